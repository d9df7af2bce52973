"""The sizes in which attention works. A step's size may choose its rows, but never its keys."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from demask_shard.kernels.cuda.tiles import H100, device_info

FEWEST_CHANNELS = 16  # Tensor cores take no smaller operand.
# This fixes the order of attention's sums. Changing it changes answers in their last bits.
KV_SPLITS = 32
# With splits, a program keeps two sums of values: one for the current split, and one for the
# finished ones. Above this many channels both do not fit in its registers, so there is one split.
WIDEST_SPLIT_HEAD = 128


class AttentionTile(NamedTuple):
    # A query tile's rows are (token, query head) pairs, so a group of heads shares its loads.
    rows: int
    keys: int  # This fixes the order of the sums: changing it changes answers in their last bits.
    warps: int
    stages: int
    # A head with more channels takes several programs, which each compute the same scores.
    value_channels: int = 128


USUAL_TILE = AttentionTile(rows=64, keys=64, warps=4, stages=3)
# These are for heads of more than 256 channels, whose queries fill much of the shared memory.
# Their scores are costly, so a program takes as many value channels as its registers hold.
WIDE_TILE = AttentionTile(rows=64, keys=32, warps=4, stages=3, value_channels=256)
WIDE_TILE_FOR_SMALL_CARDS = AttentionTile(rows=32, keys=32, warps=4, stages=2)
# This one belongs to the kernel in `hopper`, which is for heads of one width. It takes longer to
# start a task than the portable kernel does, which slows small steps with short contexts.
PERSISTENT_TILE = AttentionTile(rows=128, keys=USUAL_TILE.keys, warps=12, stages=5)
PERSISTENT_HEAD_DIM = 128
FEWEST_PERSISTENT_TOKENS = 512


class AttentionShape(NamedTuple):
    """A layer's heads on this rank, with the sizes that kernels derive from them."""

    kv_heads: int
    group: int  # the query heads that share a key/value head
    padded_group: int
    padded_dim: int
    tile: AttentionTile

    @classmethod
    def of(cls, heads: int, cache: Tensor, tokens: int) -> "AttentionShape":
        _, _, kv_heads, head_dim = cache.shape
        group = heads // kv_heads
        padded_dim = max(FEWEST_CHANNELS, triton.next_power_of_2(head_dim))
        tile = _choose_tile(padded_dim, cache)
        if tokens >= FEWEST_PERSISTENT_TOKENS and _suits_persistent_kernel(group, cache):
            tile = PERSISTENT_TILE
        return cls(kv_heads, group, triton.next_power_of_2(group), padded_dim, tile)

    @property
    def tile_tokens(self) -> int:
        """The most tokens in a query tile."""
        return max(1, self.tile.rows // self.padded_group)

    @property
    def value_channels(self) -> int:
        return min(self.padded_dim, self.tile.value_channels)

    @property
    def kv_splits(self) -> int:
        return KV_SPLITS if self.padded_dim <= WIDEST_SPLIT_HEAD else 1

    @property
    def programs_per_head(self) -> int:
        return self.padded_dim // self.value_channels


def _suits_persistent_kernel(group: int, cache: Tensor) -> bool:
    fits = cache.shape[-1] == PERSISTENT_HEAD_DIM and group <= PERSISTENT_TILE.rows
    return fits and cache.itemsize == 2 and device_info(cache.device).runs_persistent_kernels


def _choose_tile(padded_dim: int, cache: Tensor) -> AttentionTile:
    if cache.dtype == torch.float32:
        # Without tensor cores, a tile's operands must fit in registers.
        length = max(FEWEST_CHANNELS, min(64, 8192 // padded_dim))
        return AttentionTile(rows=length, keys=length, warps=8, stages=1)
    if padded_dim <= 256:
        return USUAL_TILE
    is_like_hopper = device_info(cache.device).shared_bytes >= H100.shared_bytes
    return WIDE_TILE if is_like_hopper else WIDE_TILE_FOR_SMALL_CARDS
