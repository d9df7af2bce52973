"""Groups a step's rows by what they need, so that no request pays for a neighbour's features.

A row's way through the sampler therefore depends on that row alone, and so do its bits.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.controls import Adjustments, Controls, CutOffs, HostAdjustments
from demask_shard.step.pages import NO_SLOT
from demask_shard.step.rows import NO_BIAS, HeadInputs, HostRows, Rows, Summaries
from demask_shard.step.segments import Array

MOST_LOGITS = 64 << 20  # stored at once: 384 rows of LLaDA2's, or one block of DiffusionGemma's
MOST_ROWS = 32_768  # in a chunk, because a CUDA grid's second axis ends at 65,535
ROW_TILE = 128  # A chunk costs as much as if its rows were rounded up to a multiple of this.
NO_ADJUSTMENTS: HostAdjustments = Adjustments(np.zeros(0, np.int32), *np.zeros((3, 0), np.float32))


class Need(enum.IntFlag):
    """GREEDY and LOGITS stand alone. The other flags combine, and each implies stored logits."""

    GREEDY = 0  # A fused head stores no logits for it.
    LOGITS = 1  # The row has a temperature or biases.
    EXPECTED_EMBEDDING = 2  # Its whole distribution is also multiplied with the embedding.
    ADJUSTMENTS = 4
    CUT_OFFS = 8
    DETAILS = 16
    # There is one of these for each Measure.
    RUNNERS_UP = 32
    MARGIN = 64
    ENTROPY = 128
    TEMPERED_ENTROPY = 256
    # Only some tokens are allowed. Such a row is sure to get its token, so it keeps no embedding.
    # This must be the highest flag, because the sampler expects these rows to come last.
    BITMASK = 512

    @property
    def copies_logits(self) -> bool:
        """Whether the model's own logits are still needed after others have been made of them."""
        if self & Need.RUNNERS_UP:
            return True
        changes = self & (Need.ADJUSTMENTS | Need.CUT_OFFS | Need.BITMASK | Need.MARGIN)
        return bool(changes and self & (Need.EXPECTED_EMBEDDING | Need.DETAILS))


class RowChunk(NamedTuple):
    """Rows that go through the head in one call."""

    rows: slice
    need: Need


class ControlColumns(NamedTuple, Generic[Array]):
    """The controls of R rows."""

    cut_offs: Array  # [R, 3] float32, in the order of CutOffs
    spans: Array  # [R, 2] int32: where a row's adjustments begin and end
    adjustments: Adjustments[Array]


class GroupedRows(NamedTuple):
    rows: HostRows  # sorted by need
    chunks: list[RowChunk]
    places: NDArray[np.intp] | None  # where each original row is now; None if none has moved
    bitmasks: NDArray[np.int32] | None  # [M, words], for the last M rows; None if M is 0
    controls: ControlColumns[NDArray[Any]] | None

    def in_row_order(self, summaries: Summaries) -> Summaries:
        """Undoes the sorting."""
        return summaries if self.places is None else summaries.take(self.places, axis=0)


def group_by_need(
    inputs: HeadInputs, vocab_size: int, ranks: int = 1, fused_head: bool = True
) -> GroupedRows:
    """`vocab_size` counts one rank's token ids. A fused head stores no logits for greedy rows."""
    needs = _needs_of(inputs)
    chunks = []
    first = 0
    for value, count in enumerate(np.bincount(needs).tolist()):
        if not count:
            continue
        need = Need(value)
        end = first + count
        size = count
        if need is not Need.GREEDY or not fused_head:
            size = _chunk_size(count, vocab_size * _stored_slices(need, ranks))
        for start in range(first, end, size):
            chunks.append(RowChunk(slice(start, min(start + size, end)), need))
        first = end

    rows, places = inputs.rows, None
    order: slice | NDArray[np.intp] = slice(None)
    if chunks[0].need != chunks[-1].need:
        order = np.argsort(needs, kind="stable")
        rows = Rows._make(column[order] for column in rows)
        places = np.argsort(order)

    bitmasks = controls = None
    if inputs.bitmasks:
        with_bitmask = sorted(inputs.bitmasks, key=lambda row: (needs[row], row))
        bitmasks = np.stack([inputs.bitmasks[row] for row in with_bitmask])
    if inputs.controls:
        cut_offs, spans, adjustments = _control_columns(inputs.controls, len(needs))
        controls = ControlColumns(cut_offs[order], spans[order], adjustments)
    return GroupedRows(rows, chunks, places, bitmasks, controls)


def _needs_of(inputs: HeadInputs) -> NDArray[np.intp]:
    rows = inputs.rows
    needs = np.zeros(len(rows.tokens), np.intp)
    needs[rows.keep_slots != NO_SLOT] = Need.EXPECTED_EMBEDDING
    if inputs.bitmasks:
        needs[list(inputs.bitmasks)] = Need.BITMASK
    for run in inputs.controls:
        if run.adjustments:
            needs[run.rows] |= Need.ADJUSTMENTS
        if run.cut_offs:
            needs[run.rows] |= Need.CUT_OFFS * (rows.temperatures[run.rows] > 0)
        if run.wants_details:
            needs[run.rows] |= Need.DETAILS
        if run.measure:
            needs[run.rows] |= Need[run.measure.name]
    needs_logits = (rows.temperatures > 0) | (rows.bias_ids != NO_BIAS).any(axis=1)
    needs[needs_logits & (needs == 0)] = Need.LOGITS
    return needs


def _control_columns(controls: Sequence[Controls], rows: int) -> ControlColumns[NDArray[Any]]:
    cut_offs = np.tile(np.array(CutOffs(), np.float32), (rows, 1))
    spans = np.zeros((rows, 2), np.int32)
    tables = [NO_ADJUSTMENTS]
    entries = 0
    for run in controls:
        if run.cut_offs:
            cut_offs[run.rows] = run.cut_offs
        if run.adjustments:
            tables.append(run.adjustments)
            spans[run.rows] = entries, entries + len(run.adjustments.token_ids)
            entries += len(run.adjustments.token_ids)
    joined = Adjustments(*map(np.concatenate, zip(*tables, strict=True)))
    return ControlColumns(cut_offs, spans, joined)


def _stored_slices(need: Need, ranks: int) -> int:
    """How many times the logits of one rank's vocabulary slice a row takes in memory."""
    slices = 2 if need.copies_logits else 1
    if ranks > 1 and need & (Need.CUT_OFFS | Need.DETAILS):
        slices += 2 * ranks  # All ranks' logits are gathered, and then copied into order.
    return slices


def _chunk_size(rows: int, vocab_size: int) -> int:
    """Makes as few chunks as MOST_LOGITS and MOST_ROWS allow, of about one size.

    The reason is that every chunk reads the whole head.
    """
    tiles = math.ceil(rows / ROW_TILE)
    most_rows = min(MOST_LOGITS // vocab_size, MOST_ROWS)
    most_tiles = max(1, most_rows // ROW_TILE)
    chunks = max(1, math.ceil(tiles / most_tiles))
    return math.ceil(tiles / chunks) * ROW_TILE
