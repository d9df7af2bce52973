"""Groups a step's rows by what they need, so that no request pays for a neighbour's features.

A row's way through the sampler therefore depends on that row alone, and so do its bits.
"""

import enum
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.pages import NO_SLOT
from demask_shard.step.rows import NO_BIAS, HeadInputs, HostRows, Rows, Summaries

MOST_LOGITS = 60 << 20  # stored at once: 384 rows of LLaDA2's vocabulary
ROW_TILE = 128  # A chunk costs as much as if its rows were rounded up to a multiple of this.


class Need(enum.IntEnum):
    GREEDY = 0  # No logits are stored.
    LOGITS = 1  # The row has a temperature or biases.
    EXPECTED_EMBEDDING = 2  # Its whole distribution is also multiplied with the embedding.
    # Only some tokens are allowed. Such a row is sure to get its token, so it keeps no embedding.
    BITMASK = 3


class RowChunk(NamedTuple):
    """Consecutive sorted rows that go through the head together."""

    need: Need
    rows: slice


class GroupedRows(NamedTuple):
    rows: HostRows  # sorted by need
    chunks: list[RowChunk]
    places: NDArray[np.intp] | None  # where each original row is now; None if none has moved
    bitmasks: NDArray[np.int32] | None  # [M, words], for the last M rows; None if M is 0

    def in_row_order(self, summaries: Summaries) -> Summaries:
        """Undoes the sorting."""
        return summaries if self.places is None else summaries.take(self.places, axis=0)


def group_by_need(inputs: HeadInputs, vocab_size: int) -> GroupedRows:
    rows = inputs.rows
    needs = np.full(len(rows.tokens), Need.GREEDY)
    needs[(rows.temperatures > 0) | (rows.bias_ids != NO_BIAS).any(axis=1)] = Need.LOGITS
    needs[rows.keep_slots != NO_SLOT] = Need.EXPECTED_EMBEDDING
    bitmasks = None
    if inputs.bitmasks:
        with_bitmask = sorted(inputs.bitmasks)
        needs[with_bitmask] = Need.BITMASK
        bitmasks = np.stack([inputs.bitmasks[row] for row in with_bitmask])

    chunks = []
    first = 0
    for need in Need:
        end = first + int(np.count_nonzero(needs == need))
        size = end - first if need is Need.GREEDY else _chunk_size(end - first, vocab_size)
        for start in range(first, end, max(1, size)):
            chunks.append(RowChunk(need, slice(start, min(start + size, end))))
        first = end

    if chunks[0].need == chunks[-1].need:
        return GroupedRows(rows, chunks, places=None, bitmasks=bitmasks)
    order = np.argsort(needs, kind="stable")
    ordered: HostRows = Rows._make(column[order] for column in rows)
    return GroupedRows(ordered, chunks, places=np.argsort(order), bitmasks=bitmasks)


def _chunk_size(rows: int, vocab_size: int) -> int:
    """Makes as few chunks as MOST_LOGITS allows, of about one size.

    The reason is that every chunk reads the whole head.
    """
    tiles = math.ceil(rows / ROW_TILE)
    most_tiles = max(1, MOST_LOGITS // vocab_size // ROW_TILE)
    chunks = max(1, math.ceil(tiles / most_tiles))
    return math.ceil(tiles / chunks) * ROW_TILE
