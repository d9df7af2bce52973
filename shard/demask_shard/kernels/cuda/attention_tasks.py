"""How a kernel reads a task that `attention_plan` has listed, and walks through its key tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from demask_shard.kernels.cuda.attention_plan import (
    BEGIN,
    COUNT,
    END,
    FIRST,
    PARTIAL,
    SPLIT,
    count_key_tiles,
)
from demask_shard.kernels.cuda.placement import PAGE_SIZE


class Walk(NamedTuple):
    """A place among a task's key tiles. One split is walked to its end before the next begins."""

    begin: tl.tensor  # The query tile sees the positions from `begin` to `end`.
    end: tl.tensor
    split: tl.tensor  # counted in merging order
    key_tile: tl.tensor
    opens_split: tl.tensor  # true at the first key tile of every split but the task's first


@triton.jit
def start_walk(
    task: tl.tensor, KEY_TILE: tl.constexpr, KV_SPLITS: tl.constexpr
) -> tuple[Walk, tl.tensor]:
    """Returns the task's first place, and how many key tiles it has."""
    begin, end = tl.load(task + BEGIN), tl.load(task + END)
    split = tl.load(task + SPLIT)
    key_tile = _first_key_tile(split, begin, end, KEY_TILE, KV_SPLITS)
    rounds = tl.where(
        tl.load(task + PARTIAL) < 0,
        count_key_tiles(begin, end, KEY_TILE),
        tl.cdiv(tl.cdiv(end, KEY_TILE) - key_tile, KV_SPLITS),
    )
    return Walk(begin, end, split, key_tile, tl.cast(False, tl.int1)), rounds


@triton.jit
def advance(walk: Walk, KEY_TILE: tl.constexpr, KV_SPLITS: tl.constexpr) -> Walk:
    opens_split = walk.key_tile + KV_SPLITS >= tl.cdiv(walk.end, KEY_TILE)
    split = walk.split + opens_split.to(tl.int32)
    first_of_split = _first_key_tile(split, walk.begin, walk.end, KEY_TILE, KV_SPLITS)
    key_tile = tl.where(opens_split, first_of_split, walk.key_tile + KV_SPLITS)
    return Walk(walk.begin, walk.end, split, key_tile, opens_split)


@triton.jit
def _first_key_tile(
    split: tl.tensor, begin: tl.tensor, end: tl.tensor,
    KEY_TILE: tl.constexpr, KV_SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where the nth of the splits that have keys in [begin, end) starts.

    The splits are counted in the order of their numbers. With 32 splits, key tiles 30 to 33 open
    splits 30, 31, 0 and 1, so for that range the answers are 32, 33, 30 and 31.
    """
    first = begin // KEY_TILE
    splits = tl.minimum(count_key_tiles(begin, end, KEY_TILE), KV_SPLITS)
    # The range's first key tiles open one split each. Their numbers rise, but may wrap around to 0.
    wrap = (KV_SPLITS - first % KV_SPLITS) % KV_SPLITS
    offset = split + tl.where(wrap < splits, wrap, 0)
    return first + tl.where(offset < splits, offset, offset - splits)


@triton.jit
def pages_of(table: tl.tensor, walk: Walk, KEY_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pages of a key tile's two ends. An end outside the range is moved into it first."""
    tl.static_assert(KEY_TILE <= 2 * PAGE_SIZE)
    first = tl.minimum(tl.maximum(walk.key_tile * KEY_TILE, walk.begin), walk.end - 1)
    last = tl.minimum(tl.maximum((walk.key_tile + 1) * KEY_TILE - 1, walk.begin), walk.end - 1)
    return tl.load(table + first // PAGE_SIZE), tl.load(table + last // PAGE_SIZE)


@triton.jit
def locate_keys(
    tile_pages: tl.tuple, key_tile: tl.tensor, offset: tl.tensor, SLOT_WIDTH: tl.constexpr
) -> tl.tensor:
    """Where a key tile's slots lie in the cache, as [keys, 1]. `offset` counts its keys from 0."""
    first_page, last_page = tile_pages
    page_width: tl.constexpr = PAGE_SIZE * SLOT_WIDTH
    page_at = tl.where(
        offset < PAGE_SIZE,
        first_page.to(tl.int64) * page_width,
        last_page.to(tl.int64) * page_width,
    )
    position = key_tile * offset.shape[0] + offset
    slot_at = (page_at + (position & (PAGE_SIZE - 1)) * SLOT_WIDTH)[:, None]
    # Without this hint, Triton 3.9 loads keys one number at a time.
    alignment: tl.constexpr = SLOT_WIDTH & -SLOT_WIDTH
    return tl.multiple_of(slot_at, [alignment, alignment])


@triton.jit
def locate_rows(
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
