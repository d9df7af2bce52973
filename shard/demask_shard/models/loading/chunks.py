"""Chunks, the runs of a weight's rows that are loaded and hashed as one.

A checkpoint's digest is the sum of its chunks' hashes, so any thread of any rank may hash any
chunk. Each hash covers the chunk's label, which says where in the model the values belong. The hash
of an FP8 chunk also covers its scales.
"""

from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from demask_shard.models.loading.files import DTYPES, SavedTensor
from demask_shard.models.loading.layout import Stored
from demask_shard.models.loading.scales import Scales

CHUNK_VALUES = 1 << 22  # Changing this would change the fingerprints of large models.
HASH_BYTES = 16


class Chunk(NamedTuple):
    label: str
    name: str  # of the tensor
    saved: SavedTensor
    rows: range
    scales: Scales | None = None  # if the tensor is FP8

    @property
    def offset(self) -> int:
        return self.saved.offset + self.rows.start * self.saved.row_bytes

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.saved.row_bytes

    def rows_of(self, stored: Stored) -> slice:
        """Finds a part that lies within this chunk among the chunk's rows."""
        rows = stored.rows
        return slice(rows.start - self.rows.start, rows.stop - self.rows.start)


class Contents(NamedTuple):
    """What has been read of a chunk."""

    # Every call into PyTorch hands the GIL to another thread, which for thousands of chunks costs
    # seconds. So the reading threads pass bytes around, and a tensor is made only where it is used.
    data: NDArray[np.uint8]
    saved: SavedTensor
    scales: Tensor | None  # float32 [rows, tiles across], if the values are FP8

    @property
    def values(self) -> Tensor:
        """They are [rows, last axis]."""
        return self.saved.as_rows(torch.from_numpy(self.data))


def chunks_of(
    weight: Stored, saved: SavedTensor, label: str, scales: Scales | None = None
) -> list[Chunk]:
    """The cuts depend on the weight's shape alone, not on the tensor that it is stored in."""
    rows = weight.rows
    step = max(1, CHUNK_VALUES // weight.full_shape[-1])
    return [
        Chunk(f"{label} from row {first}", weight.name, saved, rows[first : first + step], scales)
        for first in range(0, len(rows), step)
    ]


def hash_chunk(chunk: Chunk, contents: Contents) -> int:
    data, dtype = contents.data, DTYPES[chunk.saved.dtype]
    if not chunk.scales and dtype != torch.bfloat16:
        values = _narrowest(contents.values)
        data, dtype = values.view(torch.uint8).numpy(), values.dtype
    hasher = xxhash.xxh3_128(f"{chunk.label}, {dtype}:".encode())
    hasher.update(data.data)  # This releases the GIL.
    if chunk.scales and contents.scales is not None:
        # Each row's scales are hashed, so it does not count how the files group or type them.
        hasher.update(f"scales for {chunk.scales.tile_columns or 'all'} columns:".encode())
        hasher.update(contents.scales.numpy().data)
    return hasher.intdigest()


def _narrowest(values: Tensor) -> Tensor:
    """The values in the first type that holds them exactly, so that a widened copy hashes alike."""
    if not values.is_floating_point():
        return values
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if dtype == values.dtype:
            break
        # One row is enough to rule most types out.
        if _fits(values[0], dtype) and _fits(values, dtype):
            return values.to(dtype)
    return values


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)
