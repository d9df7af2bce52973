"""Moves a step's columns to the device in one copy, which the host does not wait for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.int32
    padding: float = 0  # what fills the entries that a step does not use


class StagedColumns:
    """Device tensors of fixed sizes at fixed addresses, as a CUDA graph needs them. They share one buffer.

    The last column is only reached through offsets in the others. It is not padded, and its unused end is not copied.
    """

    def __init__(self, columns: Sequence[Column], device: torch.device) -> None:
        self._columns = columns
        sizes = [-(-math.prod(column.shape) // 4) * 4 for column in columns]  # kernels expect 16-byte alignment
        self._fixed_size = sum(sizes[:-1])
        self._host = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._device = torch.empty_like(self._host, device=device)
        self._host_views = [view.numpy() for view in self._views(self._host, sizes)]
        self.tensors = self._views(self._device, sizes)

    def _views(self, buffer: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = zip(buffer.split(sizes), self._columns, strict=True)
        return [part[: math.prod(column.shape)].view(column.dtype).view(column.shape) for part, column in parts]

    def upload(self, values: Sequence[NDArray[Any]]) -> None:
        """Starts the copy. The caller must wait for the device before it uploads again."""
        for view, value, column in zip(self._host_views, values, self._columns, strict=True):
            view[: len(value)] = value
            if len(value) < len(view) and view is not self._host_views[-1]:
                view[len(value) :] = column.padding
        used = self._fixed_size + values[-1].size
        self._device[:used].copy_(self._host[:used], non_blocking=True)

    def clear(self) -> None:
        """Uploads nothing but padding."""
        self.upload([view[:0] for view in self._host_views])


def to_device(values: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    columns = [Column(value.shape, torch.float32 if value.dtype.kind == "f" else torch.int32) for value in values]
    staged = StagedColumns(columns, device)
    staged.upload(values)
    return staged.tensors
