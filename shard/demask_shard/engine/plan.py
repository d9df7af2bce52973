"""Packs the segments of one step into the columns that the model takes."""

from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from demask_shard.decoding.segment import Segment
from demask_shard.engine.pages import pages_for
from demask_shard.kernels.batch import NO_MIX, NO_SLOT, PAGE_SIZE, RowColumns, TokenColumns
from demask_shard.kernels.noise import noise_keys

Tokens = TokenColumns[NDArray[Any]]
Rows = RowColumns[NDArray[Any]]


class Placement(NamedTuple):
    """Where a request's positions lie and how far each attends. It is worked out once, so that steps only slice it."""

    pages: "array[int]"
    positions: "array[int]"
    slots: "array[int]"
    horizons: "array[int]"

    @classmethod
    def on(cls, pages: list[int], attention_block: int) -> Self:
        """A position attends up to the end of its own block of that length: 1 is causal."""
        positions = np.arange(len(pages) * PAGE_SIZE)
        slots = np.repeat(pages, PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        horizons = (positions // attention_block + 1) * attention_block
        return cls._make(
            array("i", np.asarray(each, np.int32).tobytes()) for each in (pages, positions, slots, horizons)
        )


class Plan:
    """One step, on the CPU. Its rows are packed at their first use: on a lone rank, while the GPU runs the layers."""

    def __init__(self, tokens: Tokens, pack_rows: Callable[[], Rows]) -> None:
        self.tokens, self._pack_rows = tokens, pack_rows

    @cached_property
    def rows(self) -> Rows:
        return self._pack_rows()

    @property
    def keeps(self) -> bool:
        return bool((self.rows.keep_slots != NO_SLOT).any())

    @property
    def greedy(self) -> bool:
        return not (self.rows.temperatures.any() or len(self.rows.biases))

    def __getstate__(self) -> dict[str, Any]:
        """Other ranks get the columns, and not the segments."""
        return {"tokens": self.tokens, "rows": self.rows}


def pack(segments: Sequence[Segment], placements: Sequence[Placement], tile_tokens: int) -> Plan:
    """The GPU waits for this, and on such short runs plain arrays are several times as quick as NumPy."""
    token_ids, positions, slots, horizons, tiles, pages = (array("i") for _ in range(6))
    shifts = []  # a segment's position plus its shift is its index in the batch
    for segment, placement in zip(segments, placements, strict=True):
        first, length = len(token_ids), len(segment.token_ids)
        shifts.append(first - segment.start)
        for offset in range(0, length, tile_tokens):
            tiles.fromlist([first + offset, min(tile_tokens, length - offset), len(pages)])
        own = slice(segment.start, segment.start + length)
        token_ids.fromlist(segment.token_ids)
        positions += placement.positions[own]
        slots += placement.slots[own]
        horizons += placement.horizons[own]
        pages += placement.pages[: pages_for(horizons[-1])]

    mix, smoothing = array("f", [NO_MIX]) * len(token_ids), array("f", [0]) * len(token_ids)
    for segment, shift in zip(segments, shifts, strict=True):
        for position, share in segment.mixes.items():
            mix[position + shift] = share
        for position, weight in segment.smoothing.items():
            smoothing[position + shift] = weight

    columns = map(np.asarray, (token_ids, positions, slots, horizons, mix, smoothing))
    tokens: Tokens = TokenColumns._make([*columns, np.asarray(tiles).reshape(-1, 3), np.asarray(pages)])
    return Plan(tokens, partial(_pack_rows, segments, shifts, tokens.slots))


def _pack_rows(segments: Sequence[Segment], shifts: list[int], slots: NDArray[np.int32]) -> Rows:
    counts = [len(segment.rows) for segment in segments]
    positions = np.array([position for segment in segments for position in segment.rows], np.int32)
    tokens = positions + np.array(shifts, np.int32).repeat(counts)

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
