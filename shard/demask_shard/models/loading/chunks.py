"""Chunks, the runs of a weight's rows that are loaded and hashed as one.

A checkpoint's digest is the sum of its chunks' hashes, so any thread of any rank may hash any
chunk. Each hash covers the chunk's label, which says where in the model the values belong.
"""

from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from demask_shard.models.loading.files import SavedTensor
from demask_shard.models.loading.layout import Stored

CHUNK_VALUES = 1 << 22  # Changing this would change the fingerprints of large models.
HASH_BYTES = 16


class Chunk(NamedTuple):
    label: str
    name: str  # of the tensor
    saved: SavedTensor
    rows: range

    @property
    def offset(self) -> int:
        return self.saved.offset + self.rows.start * self.saved.row_bytes

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.saved.row_bytes

    def select(self, values: Tensor, stored: Stored) -> Tensor:
        """Finds a part that lies within this chunk among its values, [rows, last axis]."""
        rows = stored.rows
        first = rows.start - self.rows.start
        return values[first : first + len(rows), stored.slices[-1]].view(stored.shape)


def chunks_of(weight: Stored, saved: SavedTensor, label: str) -> list[Chunk]:
    """The cuts depend on the weight's shape alone, not on the tensor that it is stored in."""
    rows = weight.rows
    step = max(1, CHUNK_VALUES // weight.full_shape[-1])
    return [
        Chunk(f"{label} from row {first}", weight.name, saved, rows[first : first + step])
        for first in range(0, len(rows), step)
    ]


def hash_chunk(chunk: Chunk, values: Tensor) -> int:
    values = _narrowest(values)
    hasher = xxhash.xxh3_128(f"{chunk.label}, {values.dtype}:".encode())
    hasher.update(values.view(torch.uint8).numpy().data)  # This releases the GIL.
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
