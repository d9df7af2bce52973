"""Paged split-KV attention with a visible range per token.

Such ranges cover causal, block and full masks.

Each KV split is summed on its own, and the splits are merged in the order of their numbers. That
happens in registers if one task has them all, and otherwise in a second kernel with the same
arithmetic. Keys that a token cannot see add exact zeros. So a token gets the same bits whether it
is read as part of a prompt or of a block, alone or in company. `attention_plan` defines the terms.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.cuda.attention_plan import (
    BEGIN,
    COUNT,
    END,
    FIRST,
    FIRST_PARTIAL,
    KV_SPLITS,
    MERGE_WIDTH,
    PARTIAL,
    PARTIALS,
    SPLIT,
    TABLE,
    TASK_WIDTH,
    count_key_tiles,
)
from demask_shard.kernels.cuda.attention_tiles import AttentionShape
from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.placement import PAGE_SIZE
from demask_shard.kernels.cuda.tiles import stages_that_fit

MERGED_ROWS = 4  # per program
# The merge's loop takes this many splits per round, so a short context needs only one round.
SPLITS_PER_ROUND = tl.constexpr(16)
NO_PEAK = tl.constexpr(-1e30)  # A row may see nothing in a split, and -inf minus -inf would be NaN.


def attend(
    queries: Tensor, cache: Tensor, batch: TokenBatch, work: AttentionWork, scale: float
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    shape = AttentionShape.of(heads, cache)
    kv_heads, tile = shape.kv_heads, shape.tile
    rows = shape.tile_tokens * shape.padded_group
    sizes = {
        "KV_HEADS": kv_heads, "GROUP": shape.group, "PADDED_GROUP": shape.padded_group,
        "HEAD_DIM": head_dim, "PADDED_DIM": shape.padded_dim, "ROWS": rows,
    }  # fmt: skip

    output = torch.empty_like(queries)
    partial_rows = len(work.merges) * KV_SPLITS.value * kv_heads * rows
    partial_sums = queries.new_empty(partial_rows, shape.padded_dim, dtype=torch.float32)
    partial_norms = partial_sums.new_empty(partial_rows, 2)  # each row's peak and total

    # The list of tasks has room for the worst case, so fewer programs take turns at it.
    full_tiles = triton.cdiv(tokens, shape.tile_tokens)
    task_programs = min(len(work.tasks), max(2 * full_tiles, 4 * len(work.merges)))
    query_bytes = rows * shape.padded_dim * queries.itemsize
    stage_bytes = tile.keys * (shape.padded_dim + shape.value_channels) * queries.itemsize
    _attend[(task_programs * kv_heads, shape.programs_per_head)](
        queries, cache[0], cache[1], work.tasks, batch.visible_from, batch.visible_to,
        batch.inputs.pages, output, partial_sums, partial_norms,
        math.log2(math.e) * scale, len(work.tasks), **sizes, KEY_TILE=tile.keys,
        VALUE_CHANNELS=shape.value_channels, num_warps=tile.warps, maxnreg=255,
        num_stages=stages_that_fit(tile.stages, stage_bytes, queries.device, query_bytes),
        launch_pdl=USE_PDL,
    )  # fmt: skip
    _merge_splits[(rows // MERGED_ROWS, kv_heads, len(work.merges))](
        work.merges, partial_sums, partial_norms, output, **sizes, MERGED_ROWS=MERGED_ROWS,
        launch_pdl=USE_PDL,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["task_count"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tasks: tl.tensor,
    visible_from: tl.tensor, visible_to: tl.tensor, pages: tl.tensor,
    output: tl.tensor, partial_sums: tl.tensor, partial_norms: tl.tensor, scale: float,
    task_count: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, KEY_TILE: tl.constexpr,
    VALUE_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.arange(0, ROWS)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_head = channel < HEAD_DIM
    value_channel = tl.program_id(1) * VALUE_CHANNELS + tl.arange(0, VALUE_CHANNELS)[None, :]
    in_value = (value_channel < HEAD_DIM) | (HEAD_DIM == PADDED_DIM)

    while tl.load(tasks + index * TASK_WIDTH + COUNT, index < task_count, 0) > 0:
        task = tasks + index * TASK_WIDTH
        table = pages + tl.load(task + TABLE)
        begin, end = tl.load(task + BEGIN), tl.load(task + END)
        split, partial = tl.load(task + SPLIT), tl.load(task + PARTIAL)
        token, head, real = _locate_rows(task, row, kv_head, KV_HEADS, GROUP, PADDED_GROUP)
        row_begin = tl.load(visible_from + token, real, 0)[:, None]
        row_end = tl.load(visible_to + token, real, 0)[:, None]
        # Most key tiles lie in the range that all rows see, and need no mask.
        all_see_from = tl.load(visible_from + tl.load(task + FIRST) + tl.load(task + COUNT) - 1)
        all_see_to = tl.load(visible_to + tl.load(task + FIRST))
        await_inputs()
        query = tl.load(queries + head[:, None] * HEAD_DIM + channel, real[:, None] & in_head, 0.0)

        key_tile = _first_key_tile(split, begin, end, KEY_TILE)
        tile_pages = _pages_of(table, key_tile, begin, end, KEY_TILE)
        end_tile = tl.cdiv(end, KEY_TILE)
        rounds = tl.where(
            partial < 0,
            count_key_tiles(begin, end, KEY_TILE),
            tl.cdiv(end_tile - key_tile, KV_SPLITS),
        )

        # This is an online softmax in base 2.
        # One loop runs over all splits, so that its pipeline stays full.
        peak, total, summed = _no_keys(ROWS, VALUE_CHANNELS)
        all_peak, all_total, all_summed = _no_keys(ROWS, VALUE_CHANNELS)
        split_ended = False
        for _ in range(rounds):
            ends_split = key_tile + KV_SPLITS >= end_tile
            split += ends_split.to(tl.int32)
            next_tile = tl.where(
                ends_split, _first_key_tile(split, begin, end, KEY_TILE), key_tile + KV_SPLITS
            )
            # Page numbers are loaded a round ahead, so that the loads of keys need not wait.
            next_pages = _pages_of(table, next_tile, begin, end, KEY_TILE)

            position = key_tile * KEY_TILE + tl.arange(0, KEY_TILE)
            at = _locate_keys(tile_pages, position, KV_HEADS * HEAD_DIM) + kv_head * HEAD_DIM
            key = tl.load(keys + at + channel, in_head, 0.0)
            # Slots outside the range may hold an earlier request's NaN. The mask below replaces its
            # score, but a zero weight would not cancel it in a value.
            in_range = ((position >= begin) & (position < end))[:, None]
            value = tl.load(values + at + value_channel, in_range & in_value, 0.0)

            if split_ended:
                all_peak, all_total, all_summed = _merge(
                    all_peak, all_total, all_summed, peak, total, summed
                )
                peak = tl.full([ROWS], NO_PEAK, tl.float32)

            score = tl.dot(query, tl.trans(key), input_precision="ieee")
            if (key_tile * KEY_TILE < all_see_from) | ((key_tile + 1) * KEY_TILE > all_see_to):
                score = tl.where(position[None, :] >= row_begin, score, -float("inf"))
                score = tl.where(position[None, :] < row_end, score, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
            weight = tl.exp2(tl.fma(score, scale, -new_peak[:, None]))
            decay = tl.where(split_ended, 0.0, tl.exp2(peak - new_peak))
            total = tl.fma(total, decay, tl.sum(weight, 1))
            summed = tl.dot(
                weight.to(value.dtype), value, summed * decay[:, None], input_precision="ieee"
            )
            peak = new_peak

            split_ended, key_tile, tile_pages = ends_split, next_tile, next_pages

        if partial < 0:
            all_peak, all_total, all_summed = _merge(
                all_peak, all_total, all_summed, peak, total, summed
            )
            attended = _normalize(all_total, all_summed)
            output_at = output + head[:, None] * HEAD_DIM + value_channel
            tl.store(output_at, attended, real[:, None] & in_value)
        else:
            partial_row = (partial * KV_HEADS + kv_head) * ROWS + row
            tl.store(partial_sums + partial_row[:, None] * PADDED_DIM + value_channel, summed)
            tl.store(partial_norms + 2 * partial_row, peak)
            tl.store(partial_norms + 2 * partial_row + 1, total)
        index += tl.num_programs(0) // KV_HEADS
    await_inputs()


@triton.jit
def _merge_splits(
    merges: tl.tensor, partial_sums: tl.tensor, partial_norms: tl.tensor, output: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, MERGED_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    kv_head = tl.program_id(1)
    merge = merges + tl.program_id(2) * MERGE_WIDTH
    first_partial, splits = tl.load(merge + FIRST_PARTIAL), tl.load(merge + PARTIALS)
    _, head, real = _locate_rows(merge, row, kv_head, KV_HEADS, GROUP, PADDED_GROUP)
    # Most programs have no work, and leave at once to make room.
    if (splits > 0) | (tl.program_id(2) == 0):
        await_inputs()
    if splits == 0:
        return

    channel = tl.arange(0, PADDED_DIM)[None, :]
    splits_of_row = tl.where(real, splits, 0)
    all_peak, all_total, all_summed = _no_keys(MERGED_ROWS, PADDED_DIM)
    for first in range(0, splits, SPLITS_PER_ROUND):
        # A round's loads all come first, so that they wait for memory together.
        loaded: tl.tuple = ()
        for offset in tl.static_range(SPLITS_PER_ROUND):
            partial_row = ((first_partial + first + offset) * KV_HEADS + kv_head) * ROWS + row
            used = first + offset < splits_of_row
            summed_at = partial_sums + partial_row[:, None] * PADDED_DIM + channel
            summed = tl.load(summed_at, used[:, None], 0.0)
            peak = tl.load(partial_norms + 2 * partial_row, used, NO_PEAK)
            total = tl.load(partial_norms + 2 * partial_row + 1, used, 0.0)
            loaded = loaded + ((peak, total, summed),)  # noqa: RUF005
        for offset in tl.static_range(SPLITS_PER_ROUND):
            peak, total, summed = loaded[offset]
            all_peak, all_total, all_summed = _merge(
                all_peak, all_total, all_summed, peak, total, summed
            )
    attended = _normalize(all_total, all_summed)
    output_at = output + head[:, None] * HEAD_DIM + channel
    tl.store(output_at, attended, real[:, None] & (channel < HEAD_DIM))


@triton.jit
def _pages_of(
    table: tl.tensor, key_tile: tl.tensor, begin: tl.tensor, end: tl.tensor, KEY_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pages of a key tile's two ends. An end outside the range is moved into it first."""
    tl.static_assert(KEY_TILE <= 2 * PAGE_SIZE)
    first = tl.minimum(tl.maximum(key_tile * KEY_TILE, begin), end - 1)
    last = tl.minimum(tl.maximum((key_tile + 1) * KEY_TILE - 1, begin), end - 1)
    return tl.load(table + first // PAGE_SIZE), tl.load(table + last // PAGE_SIZE)


@triton.jit
def _locate_keys(tile_pages: tl.tuple, position: tl.tensor, SLOT_WIDTH: tl.constexpr) -> tl.tensor:
    """The [positions, 1] offsets of a key tile's slots in the cache."""
    first_page, last_page = tile_pages
    page_width: tl.constexpr = PAGE_SIZE * SLOT_WIDTH
    in_first_page = tl.arange(0, position.shape[0]) < PAGE_SIZE
    page_at = tl.where(
        in_first_page, first_page.to(tl.int64) * page_width, last_page.to(tl.int64) * page_width
    )
    return (page_at + (position & (PAGE_SIZE - 1)) * SLOT_WIDTH)[:, None]


@triton.jit
def _first_key_tile(
    split: tl.tensor, begin: tl.tensor, end: tl.tensor, KEY_TILE: tl.constexpr
) -> tl.tensor:
    """Where the nth of the splits that have keys in [begin, end) starts.

    The splits are counted in the order of their numbers. Key tiles 30 to 33 open splits 30, 31, 0
    and 1, so for that range the answers are 32, 33, 30 and 31.
    """
    first = begin // KEY_TILE
    splits = tl.minimum(count_key_tiles(begin, end, KEY_TILE), KV_SPLITS)
    # The range's first key tiles open one split each. Their numbers rise, but may wrap around to 0.
    wrap = (KV_SPLITS - first % KV_SPLITS) % KV_SPLITS
    offset = split + tl.where(wrap < splits, wrap, 0)
    return first + tl.where(offset < splits, offset, offset - splits)


@triton.jit
def _no_keys(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tuple:
    """The peak score, the total weight and the weighted sum of values, before any key."""
    return (
        tl.full([ROWS], NO_PEAK, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, PADDED_DIM], tl.float32),
    )


@triton.jit
def _merge(
    all_peak: tl.tensor, all_total: tl.tensor, all_summed: tl.tensor,
    peak: tl.tensor, total: tl.tensor, summed: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Adds one split to those before it.

    The fused products are spelled out so that both kernels round alike.
    """
    new_peak = tl.maximum(all_peak, peak)
    decay = tl.exp2(all_peak - new_peak)
    share = tl.exp2(peak - new_peak)
    new_total = tl.fma(total, share, all_total * decay)
    new_summed = tl.fma(summed, share[:, None], all_summed * decay[:, None])
    return new_peak, new_total, new_summed


@triton.jit
def _normalize(total: tl.tensor, summed: tl.tensor) -> tl.tensor:
    return summed * (1 / tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def _locate_rows(
    tile: tl.tensor, row: tl.tensor, kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Locates rows of a query tile.

    Returns the token, the index among all tokens' heads, and whether the row is real.
    """
    offset = row // PADDED_GROUP
    member = row % PADDED_GROUP
    token = tl.load(tile + FIRST) + offset
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    real = (offset < tl.load(tile + COUNT)) & (member < GROUP)
    return token, head, real
