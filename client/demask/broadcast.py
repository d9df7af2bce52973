"""A trainer's tensors on their way to shards, as `Trainer` in admin.proto describes it.

Only this module of the client needs PyTorch.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo, TCPStore  # type: ignore[attr-defined]

from demask.errors import invalid

PIECE_BYTES = 64 << 20
PATIENCE = timedelta(seconds=60)  # for the group to form, and then for each piece
POLL_SECONDS = 0.02
SPELLINGS = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
}


class Entry(NamedTuple):
    """A tensor in a safetensors file."""

    dtype: str
    shape: Sequence[int]
    nbytes: int


def safetensors_header(entries: Mapping[str, Entry]) -> bytes:
    """The start of a file in which those tensors follow, in that order."""
    header = {}
    offset = 0
    for name, (dtype, shape, nbytes) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + nbytes]}
        offset += nbytes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


class Sender:
    """The trainer's end. It listens on `host` until it is freed, in a process group of its own."""

    def __init__(self, tensors: Mapping[str, Tensor], host: str) -> None:
        self.failure = ""  # what went wrong on this side, if anything has
        self._tensors = tensors
        self._header = safetensors_header(
            {name: _entry_of(name, tensor) for name, tensor in tensors.items()}
        )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listening = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise invalid(f"cannot listen on {host!r:.80}: {error.strerror}", "host") from None
        self.port: int = listening.getsockname()[1]
        self._store = TCPStore(
            host,
            self.port,
            is_master=True,
            timeout=PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listening.detach(),
        )

    def start(self, has_ended: Callable[[], bool]) -> None:
        """Sends once the shards have joined, unless the call that summons them `has_ended`.

        It does so in a thread, because neither a deadline nor Ctrl-C can interrupt gloo.
        """
        for device in {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)  # That thread does not wait for the caller's streams.
        threading.Thread(target=self._run, args=[has_ended], daemon=True).start()

    def _run(self, has_ended: Callable[[], bool]) -> None:
        try:
            self._send(has_ended)
        except RuntimeError as error:
            self.failure = str(error)  # The group is gone now, so the shards end the call.

    def _send(self, has_ended: Callable[[], bool]) -> None:
        while not (world_size := self._size_once_all_joined()):
            if has_ended():
                return
            time.sleep(POLL_SECONDS)
        group: Any = ProcessGroupGloo(self._store, 0, world_size, PATIENCE)
        size = len(self._header) + sum(tensor.nbytes for tensor in self._tensors.values())
        group.broadcast(torch.tensor([size], device="cpu"), 0).wait()
        for piece in self._pieces():
            group.broadcast(piece, 0).wait()

    def _size_once_all_joined(self) -> int | None:
        if not self._store.check(["world_size", "joined"]):
            return None
        world_size = int(self._store.get("world_size"))
        return world_size if int(self._store.get("joined")) == world_size - 1 else None

    def _pieces(self) -> Iterator[Tensor]:
        """Each is valid until the next, so the trainer needs no second copy of its weights."""
        piece = torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu")
        filled = 0
        header = torch.frombuffer(bytearray(self._header), dtype=torch.uint8)
        for tensor in (header, *self._tensors.values()):
            rest = tensor.detach().contiguous().view(-1).view(torch.uint8)
            while len(rest):
                count = min(len(rest), PIECE_BYTES - filled)
                piece[filled : filled + count] = rest[:count]
                rest = rest[count:]
                filled += count
                if filled == PIECE_BYTES:
                    yield piece
                    filled = 0
        if filled:
            yield piece[:filled]


class Receiver:
    """A shard's end. It raises RuntimeError if the trainer cannot be reached, or leaves."""

    def __init__(self, host: str, port: int, rank: int, world_size: int) -> None:
        store = TCPStore(host, port, timeout=PATIENCE)
        store.set("world_size", str(world_size))
        store.add("joined", 1)
        group: Any = ProcessGroupGloo(store, rank, world_size, PATIENCE)
        size = torch.zeros(1, dtype=torch.int64)
        group.broadcast(size, 0).wait()
        self._group = group
        self.size = int(size)  # in bytes

    def pieces(self) -> Iterator[Tensor]:
        """Each is valid until the next."""
        buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8)
        for start in range(0, self.size, PIECE_BYTES):
            piece = buffer[: self.size - start]
            self._group.broadcast(piece, 0).wait()
            yield piece


def _entry_of(name: str, tensor: Tensor) -> Entry:
    if not isinstance(name, str):
        raise invalid(f"weights must be keyed by name, not by {name!r:.80}", "weights")
    if not isinstance(tensor, Tensor):
        raise invalid(f"{name} must be a torch.Tensor, not {type(tensor).__name__}", "weights")
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_sparse:
        message = f"{name} must be a whole tensor with values; gather a sharded model first"
        raise invalid(message, "weights")
    if tensor.dtype not in SPELLINGS:
        raise invalid(f"{name} is of {tensor.dtype}, which no weight can be", "weights")
    return Entry(SPELLINGS[tensor.dtype], list(tensor.shape), tensor.nbytes)
