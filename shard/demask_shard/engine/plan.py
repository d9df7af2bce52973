"""Packs the segments of one step into the columns that the model takes."""

from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demask_shard.decoding.segment import Segment
from demask_shard.engine.pages import pages_for
from demask_shard.kernels.batch import NO_MIX, NO_SLOT, PAGE_SIZE, RowColumns, TokenColumns
from demask_shard.kernels.noise import noise_keys

Tokens = TokenColumns[NDArray[Any]]
Rows = RowColumns[NDArray[Any]]


class Plan:
    """One step, on the CPU. Its rows are packed at their first use, when the GPU is already at work on the layers."""

    def __init__(self, tokens: Tokens, pack_rows: Callable[[], Rows]) -> None:
        self.tokens, self._pack_rows = tokens, pack_rows

    @cached_property
    def rows(self) -> Rows:
        return self._pack_rows()

    @property
    def keeps(self) -> bool:
        return bool((self.rows.keep_slots != NO_SLOT).any())

    def __getstate__(self) -> dict[str, Any]:
        """Other ranks get the columns, and not the segments."""
        return {"tokens": self.tokens, "rows": self.rows}


def pack(segments: Sequence[Segment], page_tables: Sequence[list[int]], tile_tokens: int) -> Plan:
    token_ids, pages, tiles, outline = array("i"), array("i"), array("i"), array("i")
    for segment, table in zip(segments, page_tables, strict=True):
        first, length, block = len(token_ids), len(segment.token_ids), segment.attention_block
        outline.fromlist([length, first - segment.start, block, len(pages)])
        for offset in range(0, length, tile_tokens):
            tiles.fromlist([first + offset, min(tile_tokens, length - offset), len(pages)])
        end = segment.start + length
        pages.fromlist(table[: pages_for(end + -end % block)])
        token_ids.fromlist(segment.token_ids)

    by_segment = np.asarray(outline).reshape(-1, 4).T
    shifts = by_segment[1]  # a position plus its shift is its index in the batch
    token_shifts, blocks, table_starts = by_segment[1:].repeat(by_segment[0], axis=1)
    positions = np.arange(len(token_ids), dtype=np.int32) - token_shifts
    page_numbers, page_array = positions // PAGE_SIZE, np.asarray(pages)
    tokens: Tokens = TokenColumns(
        token_ids=np.asarray(token_ids),
        positions=positions,
        slots=(page_array.take(table_starts + page_numbers) - page_numbers) * PAGE_SIZE + positions,
        horizons=(positions // blocks + 1) * blocks,
        mix=_scatter([segment.mixes for segment in segments], shifts, len(positions), NO_MIX),
        smoothing=_scatter([segment.smoothing for segment in segments], shifts, len(positions), 0),
        tiles=np.asarray(tiles).reshape(-1, 3),
        pages=page_array,
    )
    return Plan(tokens, partial(_pack_rows, segments, shifts, tokens.slots))


def _scatter(
    values: list[dict[int, float]], shifts: NDArray[np.int32], tokens: int, default: float
) -> NDArray[np.float32]:
    """One column from each segment's values by position."""
    column = np.full(tokens, default, np.float32)
    if any(values):
        positions, amounts = array("i"), array("f")
        for each in values:
            positions.fromlist(list(each))
            amounts.fromlist(list(each.values()))
        column[shifts.repeat(list(map(len, values))) + positions] = amounts
    return column


def _pack_rows(segments: Sequence[Segment], shifts: NDArray[np.int32], slots: NDArray[np.int32]) -> Rows:
    counts = [len(segment.rows) for segment in segments]
    positions = np.array([position for segment in segments for position in segment.rows], np.int32)
    tokens = positions + shifts.repeat(counts)

    spans = np.zeros((len(positions), 2), np.int32)
    biases: list[tuple[int, float]] = []
    first_row = 0
    for segment in segments:
        for row, position in enumerate(segment.rows if segment.biases else (), first_row):
            entries = segment.biases.get(position, {})
            spans[row] = len(biases), len(entries)
            biases += entries.items()
        first_row += len(segment.rows)

    temperatures = np.array([segment.temperature for segment in segments], np.float32).repeat(counts)
    seeds = np.repeat([segment.seed for segment in segments], counts)
    keys = noise_keys(seeds, positions, np.repeat([segment.noise_step for segment in segments], counts))
    keep_slots = np.where(np.repeat([segment.keeps for segment in segments], counts), slots[tokens], NO_SLOT)
    return RowColumns(tokens, temperatures, keys, keep_slots, spans, np.array(biases, np.float32).reshape(-1, 2))
