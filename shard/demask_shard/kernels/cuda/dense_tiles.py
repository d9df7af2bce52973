"""Which tile a dense product takes. The tiles were timed on an H100."""

import torch
import triton
from torch import Tensor

from demask_shard.kernels.cuda.tiles import Tile, device_info
from demask_shard.kernels.weights import MOST_SMALL_ROWS, Weight, WeightFormat

FLOAT32_TILE = Tile(tokens=32, outputs=32, inputs=32, warps=4, stages=1)
# A router has so few outputs that the length of a program's loop alone sets its time.
MOST_NARROW_OUTPUTS = 512
NARROW_TILE = Tile(tokens=16, outputs=16, inputs=512, warps=2, stages=4)
# As for the experts, FP8 needs 64 outputs and four warps at least. The largest tiles come first.
FP8_TILES = [
    Tile(256, 128, 128, 8, 3),
    Tile(128, 128, 128, 8, 4),
    Tile(128, 64, 128, 4, 4),
    Tile(64, 64, 128, 4, 4),
]
# One of those is chosen only if it keeps this share of the multiprocessors busy.
BUSY_SHARE = 2 / 3


def choose_tile(x: Tensor, weight: Weight, gated: bool) -> Tile:
    if x.dtype == torch.float32:
        return FLOAT32_TILE
    outputs = weight.shape[0] // 2 if gated else weight.shape[0]
    multiprocessors = device_info(x.device).multiprocessors
    if weight.format is WeightFormat.FP8_ROWS and len(x) > MOST_SMALL_ROWS:
        return _large_fp8_tile(len(x), outputs, gated, multiprocessors)
    if weight.format is WeightFormat.PLAIN and outputs <= MOST_NARROW_OUTPUTS and not gated:
        return NARROW_TILE

    tokens = 16 if len(x) <= 16 else 32
    # A program that has a multiprocessor to itself needs a deep pipeline to keep its loads coming.
    # Programs that share one hide each other's waits, if their buffers leave room for several.
    is_alone = triton.cdiv(len(x), tokens) * triton.cdiv(outputs, 64) <= multiprocessors
    if weight.format is WeightFormat.PLAIN:
        return Tile(tokens, 64, 128, 4, stages=8 if is_alone else 3)
    return Tile(tokens, 64, 256, 4, stages=5 if is_alone else 3)


def _large_fp8_tile(tokens: int, outputs: int, gated: bool, multiprocessors: int) -> Tile:
    # A gated product keeps two sums for each output, and the first tile has no registers for that.
    for tile in FP8_TILES[1:] if gated else FP8_TILES:
        programs = triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs)
        if tile.tokens <= tokens and programs >= BUSY_SHARE * multiprocessors:
            return tile
    return FP8_TILES[-1]
