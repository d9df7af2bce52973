"""Packs the segments of one step into the tensors that the model takes."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from demask_shard.decoding.segment import Segment
from demask_shard.engine.pages import pages_for
from demask_shard.kernels.batch import NO_MIX, NO_SLOT, PAGE_SIZE, RowBatch, TokenBatch
from demask_shard.kernels.noise import noise_keys


class Plan(NamedTuple):
    """One step, on the CPU."""

    tokens: TokenBatch
    rows: RowBatch

    @property
    def keeps(self) -> bool:
        return bool((self.rows.keep_slots.numpy() != NO_SLOT).any())

    def to_arrays(self) -> list[NDArray[Any]]:
        return [column.numpy() for column in (*self.tokens, *self.rows)]

    @classmethod
    def from_arrays(cls, arrays: list[NDArray[Any]]) -> "Plan":
        columns, count = [torch.from_numpy(array) for array in arrays], len(TokenBatch._fields)
        return cls(TokenBatch._make(columns[:count]), RowBatch._make(columns[count:]))


def pack(segments: Sequence[Segment], page_tables: Sequence[list[int]], tile_tokens: int) -> Plan:
    lengths = [len(segment.token_ids) for segment in segments]
    firsts = np.cumsum([0, *lengths[:-1]])
    shifts = firsts - [segment.start for segment in segments]  # a position plus its shift is its index in the batch
    tokens = _pack_tokens(segments, page_tables, lengths, shifts, tile_tokens)
    return Plan(tokens, _pack_rows(segments, shifts, tokens.slots.numpy()))


def _pack_tokens(
    segments: Sequence[Segment],
    page_tables: Sequence[list[int]],
    lengths: list[int],
    shifts: NDArray[np.int64],
    tile_tokens: int,
) -> TokenBatch:
    mix, smoothing = np.full(sum(lengths), NO_MIX, np.float32), np.zeros(sum(lengths), np.float32)
    pages: list[int] = []
    table_starts: list[int] = []
    tiles: list[tuple[int, int, int]] = []
    for segment, table, length, shift in zip(segments, page_tables, lengths, shifts.tolist(), strict=True):
        first, end = segment.start + shift, segment.start + length
        tiles += [(first + n, min(tile_tokens, length - n), len(pages)) for n in range(0, length, tile_tokens)]
        table_starts.append(len(pages))
        pages += table[: pages_for(end + -end % segment.attention_block)]
        for column, values in ((mix, segment.mixes), (smoothing, segment.smoothing)):
            if values:
                column[_joined([values]) + shift] = list(values.values())

    positions = np.arange(sum(lengths)) - np.repeat(shifts, lengths)
    blocks = np.repeat([segment.attention_block for segment in segments], lengths)
    page_array = _joined([pages])
    slots = page_array[np.repeat(table_starts, lengths) + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    token_ids = _joined(segment.token_ids for segment in segments)
    horizons = (positions // blocks + 1) * blocks
    return TokenBatch._make(map(_tensor, (token_ids, positions, slots, horizons, mix, smoothing, tiles, page_array)))


def _pack_rows(segments: Sequence[Segment], shifts: NDArray[np.int64], slots: NDArray[np.int32]) -> RowBatch:
    counts = [len(segment.rows) for segment in segments]
    positions = _joined(segment.rows for segment in segments)
    tokens = positions + np.repeat(shifts, counts)

    spans = np.zeros((len(positions), 2), np.int32)
    biases: list[tuple[int, float]] = []
    first_row = 0
    for segment in segments:
        for row, position in enumerate(segment.rows if segment.biases else (), first_row):
            entries = segment.biases.get(position, {})
            spans[row] = len(biases), len(entries)
            biases += entries.items()
        first_row += len(segment.rows)

    temperatures = np.repeat([float(segment.temperature) for segment in segments], counts)
    seeds = np.repeat([segment.seed for segment in segments], counts)
    keys = noise_keys(seeds, positions, np.repeat([segment.noise_step for segment in segments], counts))
    keep_slots = np.where(np.repeat([segment.keeps for segment in segments], counts), slots[tokens], NO_SLOT)
    bias_array = np.array(biases, np.float32).reshape(-1, 2)
    return RowBatch._make(map(_tensor, (tokens, temperatures, keys, keep_slots, spans, bias_array)))


def _joined(lists: Iterable[Iterable[int]]) -> NDArray[np.int32]:
    return np.fromiter(chain.from_iterable(lists), np.int32)


def _tensor(values: Any) -> torch.Tensor:
    array = np.asarray(values)
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int32, copy=False))
