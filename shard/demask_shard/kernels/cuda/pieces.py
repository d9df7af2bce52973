"""Cuts a step's attention into pieces of similar cost, so that neither few requests nor one long one idle the card."""

import triton
import triton.language as tl

from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.cuda.tiles import card_of

MOST_PARTS = 16  # of one tile
UNIT = 64  # positions; contexts are cut at multiples of it
PIECE_WIDTH = tl.constexpr(6)  # a tile's three columns; its range of positions; its place among the parts, or -1
JOIN_WIDTH = tl.constexpr(4)  # a cut tile's first token and count; its first part, and how many it has


def divide_attention(batch: TokenBatch, kv_heads: int) -> AttentionWork:
    """A tile is cut if it holds more than one multiprocessor's share of the step. Rows of zeros end both lists."""
    shares = max(1, card_of(batch.tiles.device).multiprocessors // kv_heads)
    # Fewer than `shares` tiles can be that large, and so they have fewer than twice as many parts.
    pieces = batch.tiles.new_zeros(len(batch.tiles) + 2 * shares, PIECE_WIDTH.value)
    joins = batch.tiles.new_zeros(shares, JOIN_WIDTH.value)
    _divide[(1,)](
        batch.tiles, batch.horizons, pieces, joins, len(batch.tiles),
        SHARES=shares, MOST_PARTS=MOST_PARTS, UNIT=UNIT, CHUNK=256, num_warps=8,
    )  # fmt: skip
    return AttentionWork(pieces, joins)


@triton.jit(do_not_specialize=["tile_count"])
def _divide(
    tiles: tl.tensor, horizons: tl.tensor, pieces: tl.tensor, joins: tl.tensor, tile_count: int,
    SHARES: tl.constexpr, MOST_PARTS: tl.constexpr, UNIT: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    all_units = 1
    for start in range(0, tile_count, CHUNK):
        all_units += tl.sum(tl.cdiv(_read_tiles(tiles, horizons, start, tile_count, CHUNK)[3], UNIT))
    share = tl.cdiv(all_units, SHARES)

    pieces_so_far, parts_so_far, joins_so_far = 0, 0, 0
    for start in range(0, tile_count, CHUNK):
        first, count, table, end = _read_tiles(tiles, horizons, start, tile_count, CHUNK)
        units = tl.maximum(tl.cdiv(end, UNIT), 1)
        length = tl.cdiv(units, tl.minimum(tl.cdiv(units, share), MOST_PARTS)) * UNIT
        cuts = tl.cdiv(end, length)
        first_piece, pieces_so_far = _allot(cuts, pieces_so_far)
        first_part, parts_so_far = _allot(tl.where(cuts > 1, cuts, 0), parts_so_far)
        join, joins_so_far = _allot(tl.where(cuts > 1, 1, 0), joins_so_far)

        _store_rows(joins + join * JOIN_WIDTH, (first, count, first_part, cuts), cuts > 1)
        for cut in range(tl.max(cuts)):
            part, stop = tl.where(cuts > 1, first_part + cut, -1), tl.minimum(end, (cut + 1) * length)
            piece = pieces + (first_piece + cut) * PIECE_WIDTH
            _store_rows(piece, (first, count, table, cut * length, stop, part), cut < cuts)


@triton.jit
def _read_tiles(
    tiles: tl.tensor, horizons: tl.tensor, start: tl.tensor, tile_count: int, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Their columns, and the horizon of each one's last token, which sees farthest."""
    index = start + tl.arange(0, CHUNK)
    at, real = tiles + 3 * index, index < tile_count
    first, count, table = tl.load(at, real, 0), tl.load(at + 1, real, 0), tl.load(at + 2, real, 0)
    return first, count, table, tl.load(horizons + first + count - 1, count > 0, 0)


@triton.jit
def _allot(sizes: tl.tensor, used: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where runs of these sizes begin if they follow `used` entries, and how many are used then."""
    return used + tl.cumsum(sizes) - sizes, used + tl.sum(sizes)


@triton.jit
def _store_rows(rows: tl.tensor, columns: tl.tuple, wanted: tl.tensor) -> None:
    for column in tl.static_range(len(columns)):
        tl.store(rows + column, columns[column], wanted)
