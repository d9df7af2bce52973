"""What a request asks of the layers, and the columns in which a step's segments reach them."""

import enum
from array import array
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.pages import PAGE_SIZE, PageTable, pages_for

NO_MASK = -1  # the mask id of a model that has none
NO_BLEND = -1.0
UNLIMITED = 1 << 30  # more positions than any model has

Array = TypeVar("Array")  # NumPy's on the host, and torch's on the device


class Pass(enum.IntEnum):
    """The way in which the model runs on a segment."""

    PLAIN = 0
    # Layers that have an adapter apply it. KV that is shared must not come from such a pass.
    ADAPTED = 1
    # DiffusionGemma runs as its decoder, and conditions each token on its kept vector.
    CANVAS = 2


class Visibility(NamedTuple):
    """The range of its request's positions that a position attends to.

    Positions form blocks of `block_length`, one of which begins at `origin`. A position sees its
    own block and the `lookback` positions before that block. Blocks of 1 are causal attention, and
    one block over the whole canvas is full attention.
    """

    block_length: int
    origin: int = 0
    lookback: int = UNLIMITED


@dataclass(slots=True)
class Segment:
    """A run of one request's positions in a step.

    It must not end inside a block of its visibility.
    """

    start: int
    token_ids: NDArray[np.int32]  # [length]
    table: PageTable
    visibility: Visibility
    kind: Pass = Pass.PLAIN
    # If set, its KV goes to the table's scratch pages from this one on, and no other segment sees
    # it.
    # Such a segment starts on a page boundary.
    first_scratch_page: int | None = None
    # [length] Each input token's share in a blend with the mask, or NO_BLEND.
    blend: NDArray[np.float32] | None = None
    # [length] How much of each position's kept vector is added to its input.
    smoothing: NDArray[np.float32] | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def pages(self) -> "array[int]":
        """The page table through which it reads and writes KV.

        With a window there are two tables end to end, each with `pages_for(end)` entries.
        """
        if self.table.window is not None:
            entries = pages_for(self.end)
            return self.table.pages[:entries] + self.table.window[:entries]
        if self.first_scratch_page is None:
            return self.table.pages
        earlier = self.table.pages[: self.start // PAGE_SIZE]
        return earlier + self.table.scratch[self.first_scratch_page :]


class Geometry(NamedTuple, Generic[Array]):
    """The fields of a segment's record in `StepInputs.segments`. A record of zeros is padding."""

    first_token: Array  # its place among the step's tokens
    length: Array
    start: Array
    first_page: Array  # where its page table begins in `StepInputs.pages`
    kind: Array
    block_length: Array
    origin: Array
    lookback: Array


GEOMETRY_WIDTH = len(Geometry._fields)
GEOMETRY: Geometry[int] = Geometry._make(range(GEOMETRY_WIDTH))  # the index of each column


class StepInputs(NamedTuple, Generic[Array]):
    """The T tokens of a step's S segments, end to end.

    Tokens that no segment covers are padding.
    """

    token_ids: Array  # [T] int32
    blend: Array  # [T] float32
    smoothing: Array  # [T] float32
    segments: Array  # [S, GEOMETRY_WIDTH] int32
    pages: Array  # int32: the segments' page tables, end to end
