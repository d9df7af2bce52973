"""Attention for query tiles of 128 rows.

One warpgroup loads queries, keys and values. Two others take 64 rows each and share those keys, so
half as many bytes come from the L2 cache. Each computes a key tile's weights while the tensor cores
still sum the values of the tile before.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from demask_shard.kernels.cuda.attention_plan import COUNT, PARTIAL, TABLE, TASK_WIDTH
from demask_shard.kernels.cuda.attention_tasks import (
    advance,
    locate_keys,
    locate_rows,
    pages_of,
    start_walk,
)
from demask_shard.kernels.cuda.attention_tiles import (
    KV_SPLITS,
    PERSISTENT_HEAD_DIM,
    PERSISTENT_TILE,
    AttentionShape,
)
from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.hopper.ring import (
    Ring,
    await_empty,
    await_filled,
    copy_async,
    fill_when_copied,
    make_ring,
    release,
)
from demask_shard.kernels.cuda.hopper.warps import (
    COMPUTING_REGISTERS,
    LOADING_REGISTERS,
    MEAN_REGISTERS,
    warpgroup_layout,
)
from demask_shard.kernels.cuda.online_softmax import (
    NO_PEAK,
    Sums,
    hide_unseen,
    load_sight,
    merge,
    normalize,
    weigh,
)
from demask_shard.kernels.cuda.tiles import device_info

HEAD_DIM = gl.constexpr(PERSISTENT_HEAD_DIM)
ROWS = gl.constexpr(PERSISTENT_TILE.rows // 2)  # of one warpgroup
KEY_TILE = gl.constexpr(PERSISTENT_TILE.keys)
SPLITS = gl.constexpr(KV_SPLITS)
KV_STAGES = gl.constexpr(PERSISTENT_TILE.stages)
QUERY_STAGES = gl.constexpr(2)
LOADING_THREADS = gl.constexpr(128)

BUFFER_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
# Sixteen threads move one row to or from global memory.
ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
SCORE_LAYOUT = gl.constexpr(warpgroup_layout(KEY_TILE.value, depth=16))
SUM_LAYOUT = gl.constexpr(warpgroup_layout(HEAD_DIM.value, depth=16))
WEIGHT_LAYOUT = gl.constexpr(gl.DotOperandLayout(0, SUM_LAYOUT.value, k_width=2))


class Operands(NamedTuple):
    queries: gl.tensor
    key_cache: gl.tensor
    value_cache: gl.tensor
    tasks: gl.tensor
    visible_from: gl.tensor
    visible_to: gl.tensor
    pages: gl.tensor
    output: gl.tensor
    partial_sums: gl.tensor
    partial_norms: gl.tensor
    scale: gl.tensor
    task_count: gl.tensor


@dataclass(frozen=True)
class Heads:
    """These are fixed when the kernel is compiled. `AttentionShape` explains them."""

    kv_heads: int
    group: int
    padded_group: int


def attend_persistently(
    operands: tuple[Any, ...], shape: AttentionShape, device: torch.device
) -> None:
    _attend_persistently[(device_info(device).multiprocessors,)](
        *operands, Heads(shape.kv_heads, shape.group, shape.padded_group),
        num_warps=4, maxnreg=MEAN_REGISTERS, launch_pdl=USE_PDL,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["task_count"])
def _attend_persistently(
    queries: gl.tensor, keys: gl.tensor, values: gl.tensor, tasks: gl.tensor,
    visible_from: gl.tensor, visible_to: gl.tensor, pages: gl.tensor,
    output: gl.tensor, partial_sums: gl.tensor, partial_norms: gl.tensor, scale: float,
    task_count: int, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    operands = Operands(
        queries, keys, values, tasks, visible_from, visible_to, pages,
        output, partial_sums, partial_norms, scale, task_count,
    )  # fmt: skip
    # A stage has two buffers: the queries of both warpgroups, or a tile's keys and its values.
    dtype: gl.constexpr = queries.dtype.element_ty
    query_buffers = gl.allocate_shared_memory(
        dtype, [2 * QUERY_STAGES, ROWS, HEAD_DIM], BUFFER_LAYOUT
    )
    kv_buffers = gl.allocate_shared_memory(
        dtype, [2 * KV_STAGES, KEY_TILE, HEAD_DIM], BUFFER_LAYOUT
    )
    query_ring = make_ring(query_buffers, QUERY_STAGES, WRITERS=LOADING_THREADS, READERS=2)
    kv_ring = make_ring(kv_buffers, KV_STAGES, WRITERS=LOADING_THREADS, READERS=2)
    gl.warp_specialize(
        [
            (_compute, (operands, query_ring, kv_ring, gl.to_tensor(0), HEADS)),
            (_compute, (operands, query_ring, kv_ring, gl.to_tensor(1), HEADS)),
            (_load, (operands, query_ring, kv_ring, HEADS)),
        ],
        # The first function runs on the launch's `num_warps`. These lists are for the rest.
        worker_num_warps=[4, 4],
        worker_num_regs=[COMPUTING_REGISTERS, LOADING_REGISTERS],
    )


@gluon.jit
def _has_task(operands: Operands, index: gl.tensor) -> gl.tensor:
    return gl.load(operands.tasks + index * TASK_WIDTH + COUNT, index < operands.task_count, 0) > 0


@gluon.jit
def _locate_rows(
    task: gl.tensor, row: gl.tensor, kv_head: gl.tensor, HEADS: gl.constexpr
) -> gl.tuple:
    return locate_rows(task, row, kv_head, HEADS.kv_heads, HEADS.group, HEADS.padded_group)


@gluon.jit
def _load(operands: Operands, query_ring: Ring, kv_ring: Ring, HEADS: gl.constexpr) -> None:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, ROW_LAYOUT))
    offset = gl.arange(0, KEY_TILE, gl.SliceLayout(1, ROW_LAYOUT))
    channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, ROW_LAYOUT))[None, :]

    number = gl.program_id(0)  # It counts the pairs of a task and a key/value head.
    query_turn, kv_turn = 0, 0
    while _has_task(operands, number // HEADS.kv_heads):
        task = operands.tasks + number // HEADS.kv_heads * TASK_WIDTH
        kv_head = number % HEADS.kv_heads
        table = operands.pages + gl.load(task + TABLE)
        walk, rounds = start_walk(task, KEY_TILE, SPLITS)
        tile_pages = pages_of(table, walk, KEY_TILE)
        await_inputs()

        stage = await_empty(query_ring, query_turn)
        for warpgroup in range(2):
            _, head, real = _locate_rows(task, warpgroup * ROWS + row, kv_head, HEADS)
            query_at = operands.queries + head[:, None] * HEAD_DIM + channel
            copy_async(query_ring.buffers.index(2 * stage + warpgroup), query_at, real[:, None])
        fill_when_copied(query_ring, stage)
        query_turn += 1

        for _round in range(rounds):
            next_walk = advance(walk, KEY_TILE, SPLITS)
            next_pages = pages_of(table, next_walk, KEY_TILE)
            at = locate_keys(tile_pages, walk.key_tile, offset, HEADS.kv_heads * HEAD_DIM)
            at += kv_head * HEAD_DIM + channel
            # Slots outside the range may hold an earlier request's NaN, so zeros take their place.
            position = (walk.key_tile * KEY_TILE + offset)[:, None]
            in_range = (position >= walk.begin) & (position < walk.end)

            stage = await_empty(kv_ring, kv_turn)
            copy_async(kv_ring.buffers.index(2 * stage), operands.key_cache + at, in_range)
            copy_async(kv_ring.buffers.index(2 * stage + 1), operands.value_cache + at, in_range)
            fill_when_copied(kv_ring, stage)
            kv_turn += 1
            walk, tile_pages = next_walk, next_pages
        number += gl.num_programs(0)
    await_inputs()  # A program with no task must wait too.


@gluon.jit
def _compute(
    operands: Operands, query_ring: Ring, kv_ring: Ring, warpgroup: gl.tensor, HEADS: gl.constexpr
) -> None:
    dtype: gl.constexpr = kv_ring.buffers.dtype
    row = warpgroup * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORE_LAYOUT))
    offset = gl.arange(0, KEY_TILE, gl.SliceLayout(0, SCORE_LAYOUT))
    no_scores = gl.zeros([ROWS, KEY_TILE], gl.float32, SCORE_LAYOUT)

    number = gl.program_id(0)
    query_turn, kv_turn = 0, 0
    while _has_task(operands, number // HEADS.kv_heads):
        task = operands.tasks + number // HEADS.kv_heads * TASK_WIDTH
        kv_head = number % HEADS.kv_heads
        token, _, real = _locate_rows(task, row, kv_head, HEADS)
        sight = load_sight(task, operands.visible_from, operands.visible_to, token, real)
        walk, rounds = start_walk(task, KEY_TILE, SPLITS)
        query_stage = await_filled(query_ring, query_turn)
        query = query_ring.buffers.index(2 * query_stage + warpgroup)

        peak = gl.full([ROWS], NO_PEAK, gl.float32, gl.SliceLayout(1, SCORE_LAYOUT))
        total = gl.zeros_like(peak)
        summed = gl.zeros([ROWS, HEAD_DIM], gl.float32, SUM_LAYOUT)
        merged = _as_sums(peak, total, summed)
        # Each round sums the values of the round before. Round 0 has no earlier tile, so it
        # multiplies its own values by zeros.
        weight = gl.zeros([ROWS, KEY_TILE], dtype, WEIGHT_LAYOUT)
        stage = await_filled(kv_ring, kv_turn)
        for round in range(rounds):
            hopper.fence_async_shared()
            keys = kv_ring.buffers.index(2 * stage).permute((1, 0))
            last_stage = (kv_turn + gl.maximum(round - 1, 0)) % KV_STAGES
            values = kv_ring.buffers.index(2 * last_stage + 1)
            scoring = hopper.warpgroup_mma(query, keys, no_scores, use_acc=False, is_async=True)
            summing = hopper.warpgroup_mma(weight, values, summed, is_async=True)

            score = hopper.warpgroup_mma_wait(num_outstanding=1, deps=[scoring])
            score = hide_unseen(score, sight, walk.key_tile, offset)
            split_peak = gl.where(walk.opens_split, NO_PEAK, peak)
            new_weight, new_peak, new_total, decay = weigh(
                score, operands.scale, split_peak, total, walk.opens_split
            )
            # Waiting for keys here keeps the assembler from moving the wait for `summing` above the
            # softmax, which would undo the overlap.
            next_stage = await_filled(kv_ring, kv_turn + gl.minimum(round + 1, rounds - 1))

            summed, weight = hopper.warpgroup_mma_wait(num_outstanding=0, deps=[summing, weight])
            if round > 0:
                release(kv_ring, last_stage)
            if walk.opens_split:
                merged = merge(merged, _as_sums(peak, total, summed))
            summed *= gl.convert_layout(decay, SUM_LAYOUT, assert_trivial=True)
            weight = gl.convert_layout(new_weight.to(dtype), WEIGHT_LAYOUT, assert_trivial=True)
            peak, total, stage = new_peak, new_total, next_stage
            walk = advance(walk, KEY_TILE, SPLITS)

        summed = hopper.warpgroup_mma(weight, kv_ring.buffers.index(2 * stage + 1), summed)
        release(kv_ring, stage)
        release(query_ring, query_stage)
        split = _as_sums(peak, total, summed)
        partial = gl.load(task + PARTIAL)
        if partial < 0:
            attended = normalize(merge(merged, split))
            _store_output(operands, task, attended, warpgroup, kv_head, HEADS)
        else:
            first_row = (2 * (partial * HEADS.kv_heads + kv_head) + warpgroup) * ROWS
            _store_partial(operands, split, first_row)
        query_turn += 1
        kv_turn += rounds
        number += gl.num_programs(0)


@gluon.jit
def _as_sums(peak: gl.tensor, total: gl.tensor, summed: gl.tensor) -> Sums:
    """A row lies with the same threads in both layouts, so nothing moves."""
    layout: gl.constexpr = gl.SliceLayout(1, SUM_LAYOUT)
    return Sums(gl.convert_layout(peak, layout), gl.convert_layout(total, layout), summed)


@gluon.jit
def _store_output(
    operands: Operands, task: gl.tensor, attended: gl.tensor, warpgroup: gl.tensor,
    kv_head: gl.tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    row = warpgroup * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SUM_LAYOUT))
    channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, SUM_LAYOUT))[None, :]
    _, head, real = _locate_rows(task, row, kv_head, HEADS)
    gl.store(operands.output + head[:, None] * HEAD_DIM + channel, attended, real[:, None])


@gluon.jit
def _store_partial(operands: Operands, split: Sums, first_row: gl.tensor) -> None:
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SUM_LAYOUT))
    channel = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, SUM_LAYOUT))[None, :]
    gl.store(operands.partial_sums + row[:, None] * HEAD_DIM + channel, split.summed)
    gl.store(operands.partial_norms + 2 * row, split.peak)
    gl.store(operands.partial_norms + 2 * row + 1, split.total)
