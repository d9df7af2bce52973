"""Inputs of a CUDA graph, which must stay at fixed addresses and keep fixed sizes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Column(NamedTuple):
    shape: tuple[int, ...]
    padding: float = 0  # what fills the entries that a step does not use
    dtype: torch.dtype = torch.int32


class StagedColumns:
    """Device tensors that share one buffer, so that a single copy fills them all.

    The last column is only reached through offsets in the others. It is not padded, and its unused end is not copied.
    """

    def __init__(self, columns: Sequence[Column], device: torch.device) -> None:
        self._columns = columns
        sizes = [-(-math.prod(column.shape) // 4) * 4 for column in columns]  # kernels expect 16-byte alignment
        self._fixed_size = sum(sizes[:-1])
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.empty_like(self._host, device=device)
        self._host_views = [view.numpy() for view in self._views(self._host, sizes)]
        self.tensors = self._views(self._device, sizes)
        self.upload([view[:0].cpu() for view in self.tensors])

    def _views(self, buffer: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = zip(buffer.split(sizes), self._columns, strict=True)
        return [part[: math.prod(column.shape)].view(column.dtype).view(column.shape) for part, column in parts]

    def upload(self, values: Sequence[Tensor]) -> None:
        """Starts the copy. The caller must wait for the device before it uploads again."""
        for view, value, column in zip(self._host_views, values, self._columns, strict=True):
            view[: len(value)] = value.numpy()
            if view is not self._host_views[-1]:
                view[len(value) :] = column.padding
        used = self._fixed_size + values[-1].numel()
        self._device[:used].copy_(self._host[:used], non_blocking=True)
