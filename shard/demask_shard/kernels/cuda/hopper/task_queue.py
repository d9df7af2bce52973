"""Hands the tasks of an expert product to the programs, as each becomes free.

A *task* is one tile of an expert's pairs times one tile of its outputs. Neighbouring tasks share
weights or activations. Handed out in order, they start together, so all but one of them find their
operands in the L2 cache.

A program starts with the task of its own number. After that, one of its warps claims tasks from a
counter and passes their numbers to the other warps. `SIZES` is a `hopper.experts.Sizes`.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from demask_shard.kernels.cuda.dependent_launch import await_inputs
from demask_shard.kernels.cuda.expert_tasks import find_tile, list_tile_ends
from demask_shard.kernels.cuda.hopper.ring import (
    Ring,
    await_empty,
    await_filled,
    make_ring,
    release,
)

STAGES = gl.constexpr(2)
SHARED_SPACING = gl.constexpr(3)
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))


class Queue(NamedTuple):
    # These three are the routing: `pairs` has a row of `tokens` entries for each expert.
    pairs: gl.tensor
    counts: gl.tensor
    tokens: gl.tensor
    tile_ends: gl.shared_memory_descriptor
    counter: gl.tensor
    numbers: Ring


class Task(NamedTuple):
    index: gl.tensor  # how many tasks this program has done before it
    expert: gl.tensor
    output_tile: gl.tensor
    pairs: gl.tensor  # This points at its first pair.
    # This counts the expert's pairs from there on, so it may exceed the tile. It is 0 or less if
    # there is no such task.
    pairs_left: gl.tensor


@cache
def claim_counter(device: torch.device) -> Tensor:
    """It counts a launch's claims. The last claim sets it back to zero."""
    return torch.zeros(1, dtype=torch.int32, device=device)


@gluon.jit
def make_queue(
    pairs: gl.tensor, counts: gl.tensor, tokens: gl.tensor, counter: gl.tensor,
    LISTENERS: gl.constexpr, SIZES: gl.constexpr,
) -> Queue:  # fmt: skip
    layout: gl.constexpr = _in_every_warp(SIZES.padded_experts, gl.num_warps())
    places = gl.arange(0, SIZES.padded_experts, layout)
    ends = list_tile_ends(counts, places, SIZES.experts, SIZES.token_tile)
    tile_ends = gl.allocate_shared_memory(gl.int32, ends.shape, UNSWIZZLED, ends)
    buffers = gl.allocate_shared_memory(gl.int32, [STAGES, 1], UNSWIZZLED)
    numbers = make_ring(buffers, STAGES, WRITERS=1, READERS=LISTENERS)
    return Queue(pairs, counts, tokens, tile_ends, counter, numbers)


@gluon.jit
def first_task(queue: Queue, SIZES: gl.constexpr) -> Task:
    return _find_task(queue, gl.to_tensor(0), gl.program_id(0), SIZES)


@gluon.jit
def claim_next_task(queue: Queue, done: Task, SIZES: gl.constexpr) -> Task:
    await_inputs()  # The previous kernel may use the same counter.
    earlier_claims = gl.atomic_add(queue.counter, 1, sem="relaxed")
    # One claim follows each task, so there are as many claims as tasks.
    if earlier_claims + 1 == gl.max(_load_tile_ends(queue)) * SIZES.output_tiles:
        gl.store(queue.counter, 0)

    number = gl.num_programs(0) + earlier_claims
    stage = await_empty(queue.numbers, done.index)
    layout: gl.constexpr = _in_every_warp(1, gl.num_warps())
    queue.numbers.buffers.index(stage).store(gl.full([1], number, gl.int32, layout))
    mbarrier.arrive(queue.numbers.filled.index(stage))
    return _find_task(queue, done.index + 1, number, SIZES)


@gluon.jit
def await_next_task(queue: Queue, done: Task, SIZES: gl.constexpr) -> Task:
    stage = await_filled(queue.numbers, done.index)
    layout: gl.constexpr = _in_every_warp(1, gl.num_warps())
    # A reduction turns the vector of one entry into a scalar.
    number = gl.max(queue.numbers.buffers.index(stage).load(layout))
    release(queue.numbers, stage)
    return _find_task(queue, done.index + 1, number, SIZES)


@gluon.jit
def _find_task(queue: Queue, index: gl.tensor, number: gl.tensor, SIZES: gl.constexpr) -> Task:
    tile_ends = _load_tile_ends(queue)
    tile = _tile_at(number // SIZES.output_tiles, tile_ends)
    expert, first, count = find_tile(queue.counts, tile_ends, tile, SIZES.experts, SIZES.token_tile)
    pairs = queue.pairs + expert * queue.tokens + first
    return Task(index, expert, number % SIZES.output_tiles, pairs, count)


@gluon.jit
def _tile_at(place: gl.tensor, tile_ends: gl.tensor) -> gl.tensor:
    """The tile of pairs that has this place in the order of work.

    Work starts with the shared expert, if there is one. Its many tiles all read the same weights,
    and side by side they would leave the memory idle. So they take every third place, if there are
    enough other tiles.
    """
    shared_tiles = gl.min(tile_ends)  # The ends rise, so this is the first.
    spread_end = SHARED_SPACING * shared_tiles
    lap = place // SHARED_SPACING
    spread = gl.where(place % SHARED_SPACING == 0, lap, shared_tiles + place - lap - 1)
    return gl.where((place < spread_end) & (spread_end <= gl.max(tile_ends)), spread, place)


@gluon.jit
def _load_tile_ends(queue: Queue) -> gl.tensor:
    return queue.tile_ends.load(_in_every_warp(queue.tile_ends.shape[0], gl.num_warps()))


@gluon.constexpr_function
def _in_every_warp(length: int, warps: int) -> gl.BlockedLayout:
    """Every warp holds the whole vector, so it can search it without waiting for the others."""
    return gl.BlockedLayout([max(1, length // 32)], [32], [warps], [0])
