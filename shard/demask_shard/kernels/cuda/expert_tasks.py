"""Cuts the experts' lists of pairs into tiles. Each program finds its own, so no kernel must plan.

The last experts go first. Any shared experts are the last, and their many full tiles would leave
the memory idle at the end.
"""

import triton
import triton.language as tl


@triton.jit
def list_tile_ends(
    counts: tl.tensor, places: tl.tensor, EXPERTS: tl.constexpr, TOKEN_TILE: tl.constexpr
) -> tl.tensor:
    """The running total of tiles, from the last expert to the first. `places` is an arange."""
    expert = EXPERTS - 1 - places
    count = tl.load(counts + expert, expert >= 0, 0)
    return tl.cumsum(tl.cdiv(count, TOKEN_TILE))


@triton.jit
def find_tile(
    counts: tl.tensor,
    tile_ends: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds the expert that owns a tile.

    Returns the expert, the tile's start in that expert's list, and how many pairs there are from
    there. Past the last tile, that number is not positive.
    """
    earlier = tile_ends <= tile
    owner = EXPERTS - 1 - tl.sum(earlier.to(tl.int32))
    first = (tile - tl.max(tl.where(earlier, tile_ends, 0))) * TOKEN_TILE
    return owner, first, tl.load(counts + owner, owner >= 0, 0) - first
