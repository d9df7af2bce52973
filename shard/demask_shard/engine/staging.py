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

    The last column is only reached through offsets in the others, so it is not padded. It may be mostly unused: `send`
    always copies the same `usual` entries of it, so that a graph can capture that, and `fill` itself copies any more.
    """

    def __init__(self, columns: Sequence[Column], device: torch.device, usual: int) -> None:
        self._columns = columns
        sizes = [-(-math.prod(column.shape) // 4) * 4 for column in columns]  # kernels expect 16-byte alignment
        self._last_begins = sum(sizes[:-1])
        self._sent = self._last_begins + usual
        self._host = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._device = torch.empty_like(self._host, device=device)
        self._host_views = [view.numpy() for view in self._views(self._host, sizes)]
        self.tensors = self._views(self._device, sizes)

    def _views(self, buffer: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = zip(buffer.split(sizes), self._columns, strict=True)
        return [part[: math.prod(column.shape)].view(column.dtype).view(column.shape) for part, column in parts]

    def fill(self, values: Sequence[NDArray[Any]]) -> None:
        """The device must have finished the last `send`."""
        for view, value, column in zip(self._host_views, values, self._columns, strict=True):
            view[: len(value)] = value
            if len(value) < len(view) and view is not self._host_views[-1]:
                view[len(value) :] = column.padding
        if (used := self._last_begins + values[-1].size) > self._sent:
            self._device[self._sent : used].copy_(self._host[self._sent : used], non_blocking=True)

    def clear(self) -> None:
        """Fills in nothing but padding."""
        self.fill([view[:0] for view in self._host_views])

    def send(self) -> None:
        self._device[: self._sent].copy_(self._host[: self._sent], non_blocking=True)


def to_device(values: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    columns = [Column(value.shape, torch.float32 if value.dtype.kind == "f" else torch.int32) for value in values]
    staged = StagedColumns(columns, device, usual=values[-1].size)
    staged.fill(values)
    staged.send()
    return staged.tensors
