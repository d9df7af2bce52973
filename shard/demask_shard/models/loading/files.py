"""A checkpoint's files: text, JSON, and safetensors as tensors at known offsets.

Values are read with system calls. Through a memory map, a failing volume or a truncated file would
kill the process with SIGBUS, and each page fault would be one small request to the volume.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from demask_common.errors import StartupError
from demask_common.text import decode_text

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
E4M3 = "F8_E4M3"
DTYPES = FLOATS | {E4M3: torch.float8_e4m3fn, "U8": torch.uint8}
LENGTH_BYTES = 8  # A file begins with the length of its header.


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return values


class Readable(Protocol):
    @property
    def path(self) -> Path: ...

    def read_into(self, buffer: Tensor, offset: int) -> None: ...


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._version = _version_of(file.fileno())
                # The library checks the header against the file, but does not tell the offsets.
                safe_open(path, framework="numpy")
                header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
                header = json.loads(file.read(header_bytes))
        except OSError as error:
            raise StartupError(f"cannot read the weights file {path}: {error}") from None
        except (SafetensorError, ValueError) as error:
            raise StartupError(
                f"the weights file {path} is truncated or damaged: {error}"
            ) from None

        header.pop("__metadata__", None)
        self.tensors = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            self.tensors[name] = SavedTensor(
                file=self,
                offset=LENGTH_BYTES + header_bytes + start,
                nbytes=end - start,
                dtype=entry["dtype"],
                shape=tuple(entry["shape"]),
            )

    def read_into(self, buffer: Tensor, offset: int) -> None:
        """Fills a buffer of bytes. Any thread may call this."""
        try:
            # The kernel reads ahead for each open file, so streams must not share one.
            with self.path.open("rb") as file:
                file.seek(offset)
                count = file.readinto(buffer.numpy().data)
                version = _version_of(file.fileno())
        except OSError as error:
            raise StartupError(f"cannot read the weights file {self.path}: {error}") from None
        if count < len(buffer) or version != self._version:
            raise StartupError(
                f"the weights file {self.path} was truncated or changed while it was being read"
            )


def _version_of(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


class SavedTensor(NamedTuple):
    """A tensor in a file. Its rows run along the last axis, and are counted over all others."""

    file: Readable
    offset: int
    nbytes: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.nbytes // math.prod(self.shape[:-1])

    def read(self, rows: range) -> Tensor:
        buffer = torch.empty(len(rows) * self.row_bytes, dtype=torch.uint8)
        self.file.read_into(buffer, self.offset + rows.start * self.row_bytes)
        return self.as_rows(buffer)

    def as_rows(self, buffer: Tensor) -> Tensor:
        """Views some of its bytes as [rows, last axis]."""
        return buffer.view(DTYPES[self.dtype]).view(-1, self.shape[-1])
