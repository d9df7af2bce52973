"""Paged split-KV attention with a visible range per token.

Such ranges cover causal, block and full masks.

Each KV split is summed on its own, and the splits are merged in the order of their numbers. That
happens in registers if one task has them all, and otherwise in a second kernel with the same
arithmetic. Keys that a token cannot see add exact zeros. So a token gets the same bits whether it
is read as part of a prompt or of a block, alone or in company. `attention_plan` defines the terms.

A head of more than 128 channels has just one split, and so needs no second kernel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.cuda.attention_plan import (
    COUNT,
    FIRST_PARTIAL,
    MERGE_WIDTH,
    PARTIAL,
    PARTIALS,
    TABLE,
    TASK_WIDTH,
)
from demask_shard.kernels.cuda.attention_tasks import (
    advance,
    locate_keys,
    locate_rows,
    pages_of,
    start_walk,
)
from demask_shard.kernels.cuda.attention_tiles import PERSISTENT_TILE, AttentionShape
from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.online_softmax import (
    NO_PEAK,
    Sums,
    hide_unseen,
    load_sight,
    merge,
    no_keys,
    normalize,
    weigh,
)
from demask_shard.kernels.cuda.tiles import stages_that_fit

MERGED_ROWS = 4  # per program
# The merge's loop takes this many splits per round, so a short context needs only one round.
SPLITS_PER_ROUND = tl.constexpr(16)


def attend(
    queries: Tensor, cache: Tensor, batch: TokenBatch, work: AttentionWork, scale: float
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    shape = AttentionShape.of(heads, cache, tokens)
    kv_heads, tile = shape.kv_heads, shape.tile
    rows = shape.tile_tokens * shape.padded_group
    sizes = {
        "KV_HEADS": kv_heads, "GROUP": shape.group, "PADDED_GROUP": shape.padded_group,
        "HEAD_DIM": head_dim, "PADDED_DIM": shape.padded_dim, "ROWS": rows,
    }  # fmt: skip

    output = torch.empty_like(queries)
    partial_rows = len(work.merges) * shape.kv_splits * kv_heads * rows
    partial_sums = queries.new_empty(partial_rows, shape.padded_dim, dtype=torch.float32)
    partial_norms = partial_sums.new_empty(partial_rows, 2)  # each row's peak and total

    operands = (
        queries, cache[0], cache[1], work.tasks, batch.visible_from, batch.visible_to,
        batch.inputs.pages, output, partial_sums, partial_norms,
        math.log2(math.e) * scale, len(work.tasks),
    )  # fmt: skip
    if tile is PERSISTENT_TILE:
        # Under another release of Triton, even this import might fail.
        from demask_shard.kernels.cuda.hopper.attention import attend_persistently

        attend_persistently(operands, shape, queries.device)
    else:
        # The list of tasks has room for the worst case, so fewer programs take turns at it.
        full_tiles = triton.cdiv(tokens, shape.tile_tokens)
        task_programs = min(len(work.tasks), max(2 * full_tiles, 4 * len(work.merges)))
        query_bytes = rows * shape.padded_dim * queries.itemsize
        stage_bytes = tile.keys * (shape.padded_dim + shape.value_channels) * queries.itemsize
        _attend[(task_programs * kv_heads, shape.programs_per_head)](
            *operands, **sizes, KEY_TILE=tile.keys, KV_SPLITS=shape.kv_splits,
            VALUE_CHANNELS=shape.value_channels,
            num_warps=tile.warps, maxnreg=255, launch_pdl=USE_PDL,
            num_stages=stages_that_fit(tile.stages, stage_bytes, queries.device, query_bytes),
        )  # fmt: skip
    if shape.kv_splits > 1:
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
    KV_SPLITS: tl.constexpr, VALUE_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.arange(0, ROWS)
    offset = tl.arange(0, KEY_TILE)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_head = channel < HEAD_DIM
    value_channel = tl.program_id(1) * VALUE_CHANNELS + tl.arange(0, VALUE_CHANNELS)[None, :]
    in_value = (value_channel < HEAD_DIM) | (HEAD_DIM == PADDED_DIM)

    while tl.load(tasks + index * TASK_WIDTH + COUNT, index < task_count, 0) > 0:
        task = tasks + index * TASK_WIDTH
        table = pages + tl.load(task + TABLE)
        partial = tl.load(task + PARTIAL)
        token, head, real = locate_rows(task, row, kv_head, KV_HEADS, GROUP, PADDED_GROUP)
        sight = load_sight(task, visible_from, visible_to, token, real)
        walk, rounds = start_walk(task, KEY_TILE, KV_SPLITS)
        tile_pages = pages_of(table, walk, KEY_TILE)
        await_inputs()
        query = tl.load(queries + head[:, None] * HEAD_DIM + channel, real[:, None] & in_head, 0.0)

        # One loop runs over all splits, so that its pipeline stays full.
        peak, total, summed = no_keys(ROWS, VALUE_CHANNELS)
        merged = no_keys(ROWS, VALUE_CHANNELS)
        for _ in range(rounds):
            # Page numbers are loaded a round ahead, so that the loads of keys need not wait.
            next_walk = advance(walk, KEY_TILE, KV_SPLITS)
            next_pages = pages_of(table, next_walk, KEY_TILE)

            at = locate_keys(tile_pages, walk.key_tile, offset, KV_HEADS * HEAD_DIM)
            at += kv_head * HEAD_DIM
            key = tl.load(keys + at + channel, in_head, 0.0)
            # Slots outside the range may hold an earlier request's NaN. The mask below replaces its
            # score, but a zero weight would not cancel it in a value.
            position = (walk.key_tile * KEY_TILE + offset)[:, None]
            in_range = (position >= walk.begin) & (position < walk.end)
            value = tl.load(values + at + value_channel, in_range & in_value, 0.0)

            if KV_SPLITS > 1 and walk.opens_split:
                merged = merge(merged, Sums(peak, total, summed))
                peak = tl.full([ROWS], NO_PEAK, tl.float32)
            score = tl.dot(query, tl.trans(key), input_precision="ieee")
            score = hide_unseen(score, sight, walk.key_tile, offset)
            weight, peak, total, decay = weigh(score, scale, peak, total, walk.opens_split)
            summed = tl.dot(weight.to(value.dtype), value, summed * decay, input_precision="ieee")

            walk, tile_pages = next_walk, next_pages

        if KV_SPLITS == 1 or partial < 0:
            attended = normalize(merge(merged, Sums(peak, total, summed)))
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
    record = merges + tl.program_id(2) * MERGE_WIDTH
    first_partial, splits = tl.load(record + FIRST_PARTIAL), tl.load(record + PARTIALS)
    _, head, real = locate_rows(record, row, kv_head, KV_HEADS, GROUP, PADDED_GROUP)
    # Most programs have no work, and leave at once to make room.
    if (splits > 0) | (tl.program_id(2) == 0):
        await_inputs()
    if splits == 0:
        return

    channel = tl.arange(0, PADDED_DIM)[None, :]
    splits_of_row = tl.where(real, splits, 0)
    merged = no_keys(MERGED_ROWS, PADDED_DIM)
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
            merged = merge(merged, Sums(*loaded[offset]))
    attended = normalize(merged)
    output_at = output + head[:, None] * HEAD_DIM + channel
    tl.store(output_at, attended, real[:, None] & (channel < HEAD_DIM))
