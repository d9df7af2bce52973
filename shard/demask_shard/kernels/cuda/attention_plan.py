"""Divides a step's attention into tasks.

That way neither few requests nor one long context idle the card.

A *query tile* is a run of one segment's tokens. A *key tile* is a run of positions of one length,
counted from position 0. With n *KV splits*, key tile j belongs to split j % n. So the splits of
any context are about equally long, and where a key falls depends only on its position.

A task takes a query tile through all its splits or, if that would take too long, through just one.
The plan decides only who computes a split, so it changes no bit of the result.

The persistent kernel works in *laps*: in each, every program takes one task for one key/value head.
The query tiles of a last lap that is nearly empty are *stragglers*.
"""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.cuda.attention_tiles import PERSISTENT_TILE, AttentionShape
from demask_shard.kernels.cuda.placement import FIRST_PAGE, FIRST_TOKEN, GEOMETRY_WIDTH, LENGTH
from demask_shard.kernels.cuda.tiles import device_info

MERGE_COST = 2  # Merging a query tile's splits takes about as long as this many key tiles.
# Splitting costs extra work, so stragglers are split only if they fill at most 1/6 of their lap.
STRAGGLER_RATIO = tl.constexpr(6)

# A query tile's record holds its first token and how many it has, where its page table begins, and
# the two ends of the range that it sees.
FIRST, COUNT, TABLE, BEGIN, END, TILE_WIDTH = map(tl.constexpr, range(6))
# A task's record goes on with its split, in merging order, and the place of its partial result.
# That place is -1 if the task takes all splits.
SPLIT, PARTIAL, TASK_WIDTH = map(tl.constexpr, range(5, 8))
# A merge's record has FIRST and COUNT, the place of its first partial result, and their number.
FIRST_PARTIAL, PARTIALS, MERGE_WIDTH = map(tl.constexpr, range(2, 5))


def plan_attention(batch: TokenBatch, heads: int, cache: Tensor) -> AttentionWork:
    """Lists the step's tasks and merges.

    The card has room for `shares` query tiles, with two multiprocessors for each of their programs.
    A query tile is split if it has more than 1/`shares` of the step's key tiles, plus MERGE_COST.
    If no query tile is that long, stragglers of more than MERGE_COST key tiles are split, or most
    of the card would wait for them.

    Either way at most `shares` query tiles are split, and the lists have room for no more. Records
    of zeros end both lists.
    """
    segments = batch.inputs.segments
    shape = AttentionShape.of(heads, cache, len(batch.slots))
    tile_tokens = shape.tile_tokens
    programs = shape.kv_heads * shape.programs_per_head
    multiprocessors = device_info(segments.device).multiprocessors
    shares = max(1, multiprocessors // (2 * programs))
    most_tiles = len(batch.slots) // tile_tokens + len(segments)

    tiles = segments.new_zeros(most_tiles, TILE_WIDTH.value)
    tasks = segments.new_zeros(most_tiles + shares * shape.kv_splits, TASK_WIDTH.value)
    merges = segments.new_zeros(shares, MERGE_WIDTH.value)
    _list_query_tiles[(len(segments),)](
        segments, batch.visible_from, batch.visible_to, tiles, TILE_TOKENS=tile_tokens, ROUND=128
    )
    _list_tasks[(1,)](
        tiles,
        tasks,
        merges,
        most_tiles,
        SHARES=shares,
        MERGE_COST=MERGE_COST,
        KEY_TILE=shape.tile.keys,
        KV_SPLITS=shape.kv_splits,
        KV_HEADS=shape.kv_heads,
        LAP_PROGRAMS=multiprocessors if shape.tile is PERSISTENT_TILE else 0,
        ROUND=256,
        num_warps=8,
    )
    return AttentionWork(tasks, merges)


@triton.jit
def _list_query_tiles(
    segments: tl.tensor, visible_from: tl.tensor, visible_to: tl.tensor, tiles: tl.tensor,
    TILE_TOKENS: tl.constexpr, ROUND: tl.constexpr,
) -> None:  # fmt: skip
    segment = segments + tl.program_id(0) * GEOMETRY_WIDTH
    first_token = tl.load(segment + FIRST_TOKEN)
    length = tl.load(segment + LENGTH)
    table = tl.load(segment + FIRST_PAGE) + tl.zeros([ROUND], tl.int32)
    # Each earlier segment ends in at most one short tile, so their tiles all lie before this place.
    first_place = first_token // TILE_TOKENS + tl.program_id(0)

    for start in range(0, tl.cdiv(length, TILE_TOKENS), ROUND):
        tile = start + tl.arange(0, ROUND)
        first = first_token + tile * TILE_TOKENS
        count = tl.minimum(length - tile * TILE_TOKENS, TILE_TOKENS)
        begin = tl.load(visible_from + first, count > 0, 0)
        end = tl.load(visible_to + first + count - 1, count > 0, 0)
        _store_records(
            tiles + (first_place + tile) * TILE_WIDTH, (first, count, table, begin, end), count > 0
        )


@triton.jit(do_not_specialize=["tile_count"])
def _list_tasks(
    tiles: tl.tensor, tasks: tl.tensor, merges: tl.tensor, tile_count: int,
    SHARES: tl.constexpr, MERGE_COST: tl.constexpr, KEY_TILE: tl.constexpr,
    KV_SPLITS: tl.constexpr, KV_HEADS: tl.constexpr, LAP_PROGRAMS: tl.constexpr,
    ROUND: tl.constexpr,
) -> None:  # fmt: skip
    most_unsplit, first_straggler = _find_limits(
        tiles, tile_count, SHARES, MERGE_COST, KEY_TILE, KV_HEADS, LAP_PROGRAMS, ROUND
    )

    tasks_used, partials_used, merges_used, tiles_seen = 0, 0, 0, 0
    for start in range(0, tile_count, ROUND):
        first, count, table, begin, end = _load_query_tiles(tiles, start, tile_count, ROUND)
        key_tiles = count_key_tiles(begin, end, KEY_TILE)
        place, tiles_seen = _allot((key_tiles > 0).to(tl.int32), tiles_seen)
        # A straggler is split as soon as that saves more than its merge costs.
        limit = tl.where(place >= first_straggler, MERGE_COST, most_unsplit)
        is_split = (key_tiles > limit) & (KV_SPLITS > 1)
        task_count = tl.minimum(key_tiles, tl.where(is_split, KV_SPLITS, 1))
        first_task, tasks_used = _allot(task_count, tasks_used)
        first_partial, partials_used = _allot(tl.where(is_split, task_count, 0), partials_used)
        merge, merges_used = _allot(is_split.to(tl.int32), merges_used)

        _store_records(
            merges + merge * MERGE_WIDTH, (first, count, first_partial, task_count), is_split
        )
        for split in range(tl.max(task_count)):
            partial = tl.where(is_split, first_partial + split, -1)
            task = tasks + (first_task + split) * TASK_WIDTH
            _store_records(
                task, (first, count, table, begin, end, split, partial), split < task_count
            )


@triton.jit
def _find_limits(
    tiles: tl.tensor, tile_count: int, SHARES: tl.constexpr, MERGE_COST: tl.constexpr,
    KEY_TILE: tl.constexpr, KV_HEADS: tl.constexpr, LAP_PROGRAMS: tl.constexpr, ROUND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The most key tiles of a query tile that is not split, and the first straggler's place."""
    all_key_tiles, query_tiles, longest = 1, 0, 0
    for start in range(0, tile_count, ROUND):
        tile = _load_query_tiles(tiles, start, tile_count, ROUND)
        key_tiles = count_key_tiles(tile[BEGIN], tile[END], KEY_TILE)
        all_key_tiles += tl.sum(key_tiles)
        query_tiles += tl.sum((key_tiles > 0).to(tl.int32))
        longest = tl.maximum(longest, tl.max(key_tiles))
    most_unsplit = tl.cdiv(all_key_tiles, SHARES) + MERGE_COST

    stragglers = 0
    if LAP_PROGRAMS and longest <= most_unsplit:
        busy_in_last_lap = query_tiles * KV_HEADS % LAP_PROGRAMS
        if busy_in_last_lap * STRAGGLER_RATIO <= LAP_PROGRAMS:
            stragglers = tl.cdiv(busy_in_last_lap, KV_HEADS)
    return most_unsplit, query_tiles - stragglers


@triton.jit
def count_key_tiles(begin: tl.tensor, end: tl.tensor, KEY_TILE: tl.constexpr) -> tl.tensor:
    return tl.cdiv(end, KEY_TILE) - begin // KEY_TILE


@triton.jit
def _load_query_tiles(
    tiles: tl.tensor, start: tl.tensor, tile_count: int, ROUND: tl.constexpr
) -> tl.tuple:
    index = start + tl.arange(0, ROUND)
    tile = tiles + index * TILE_WIDTH
    real = index < tile_count
    return (
        tl.load(tile + FIRST, real, 0),
        tl.load(tile + COUNT, real, 0),
        tl.load(tile + TABLE, real, 0),
        tl.load(tile + BEGIN, real, 0),
        tl.load(tile + END, real, 0),
    )


@triton.jit
def _allot(sizes: tl.tensor, used: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where runs of these sizes begin if they follow `used` entries, and how many are used then."""
    return used + tl.cumsum(sizes) - sizes, used + tl.sum(sizes)


@triton.jit
def _store_records(records: tl.tensor, columns: tl.tuple, wanted: tl.tensor) -> None:
    for column in tl.static_range(len(columns)):
        tl.store(records + column, columns[column], wanted)
