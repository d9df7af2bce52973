"""Moves a step's columns to the device in one copy, which the host does not wait for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 4  # entries; kernels expect each column to begin at a multiple of 16 bytes


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.int32
    padding: float = 0  # what fills the entries that a step does not use


class StagedColumns:
    """Device tensors of fixed sizes at fixed addresses, as a CUDA graph needs them.

    They share one buffer.

    The last column is reached only through offsets in the others, so it is not padded, and most of
    it may be unused. `send` always copies its first `always_sent` entries, so that a graph can
    capture the copy. When a step uses more, `fill` copies the rest itself.
    """

    def __init__(self, columns: Sequence[Column], device: torch.device, always_sent: int) -> None:
        self._columns = columns
        sizes = [math.ceil(math.prod(column.shape) / ALIGNMENT) * ALIGNMENT for column in columns]
        self._last_begins = sum(sizes[:-1])
        self._sent_end = self._last_begins + always_sent
        self._host = torch.empty(
            sum(sizes), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        self._device = torch.empty_like(self._host, device=device)
        self._host_views = [view.numpy() for view in self._views(self._host, sizes)]
        self.tensors = self._views(self._device, sizes)

    def fill(self, values: Sequence[NDArray[Any]]) -> None:
        """The device must have finished the last `send`."""
        for view, value, column in zip(self._host_views, values, self._columns, strict=True):
            view[: len(value)] = value
            if len(value) < len(view) and view is not self._host_views[-1]:
                view[len(value) :] = column.padding

        used = self._last_begins + values[-1].size
        if used > self._sent_end:
            self._copy(slice(self._sent_end, used))

    def clear(self) -> None:
        """Fills in nothing but padding."""
        self.fill([view[:0] for view in self._host_views])

    def send(self) -> None:
        self._copy(slice(self._sent_end))

    def _copy(self, entries: slice) -> None:
        self._device[entries].copy_(self._host[entries], non_blocking=True)

    def _views(self, buffer: Tensor, sizes: list[int]) -> list[Tensor]:
        views = []
        for entries, column in zip(buffer.split(sizes), self._columns, strict=True):
            used = entries[: math.prod(column.shape)]
            views.append(used.view(column.dtype).view(column.shape))
        return views


def to_device(values: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Copies int32 and float32 arrays."""
    columns = [
        Column(value.shape, torch.float32 if value.dtype.kind == "f" else torch.int32)
        for value in values
    ]
    staged = StagedColumns(columns, device, always_sent=values[-1].size)
    staged.fill(values)
    staged.send()
    return staged.tensors
