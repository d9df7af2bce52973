"""Which tile a dense product takes. The tiles were timed on an H100."""

import torch
import triton
from torch import Tensor

from demask_shard.kernels.cuda.tiles import Tile, device_info
from demask_shard.kernels.weights import MOST_SMALL_ROWS, Weight, WeightFormat

FLOAT32_TILE = Tile(tokens=32, outputs=32, inputs=32, warps=4, stages=1)
USUAL_OUTPUTS = 64  # of a tile. Hopper's fastest instruction takes no fewer.
# A router has so few outputs that the length of a program's loop alone sets its time.
MOST_NARROW_OUTPUTS = 512
NARROW_TILE = Tile(tokens=16, outputs=16, inputs=512, warps=2, stages=4)
# Narrow tiles also suit a larger matrix if usual ones would use at most a third of the card. But
# every program reads all the tokens, so that holds only up to this many tokens.
MOST_NARROW_TOKENS = 8
# As for the experts, FP8 needs 64 outputs and four warps at least. The largest tiles come first.
FP8_TILES = [
    Tile(256, 128, 128, 8, 4),
    Tile(128, 128, 128, 8, 4),
    Tile(128, 64, 128, 4, 4),
    Tile(64, 64, 128, 4, 4),
]
# One of those is chosen only if it keeps this share of the multiprocessors busy.
BUSY_SHARE = 2 / 3
DEEP_STAGES = {128: 8, 256: 5}  # by the tile's inputs, since longer rounds need larger buffers


def choose_tile(x: Tensor, weight: Weight) -> Tile:
    if x.dtype == torch.float32:
        return FLOAT32_TILE
    tokens, outputs = len(x), weight.shape[0]
    multiprocessors = device_info(x.device).multiprocessors
    if weight.format is WeightFormat.PLAIN and _is_narrow(tokens, outputs, multiprocessors):
        return NARROW_TILE

    if weight.format is WeightFormat.FP8_ROWS and tokens > MOST_SMALL_ROWS:
        tile = _large_fp8_tile(tokens, outputs, multiprocessors)
    else:
        tile = _small_tile(tokens, outputs, weight.format, multiprocessors)
    # A program that has a multiprocessor to itself needs a deep pipeline to keep its loads coming.
    # Programs that share one hide each other's waits, if their buffers leave room for several.
    if tile.outputs == USUAL_OUTPUTS and _programs(tile, tokens, outputs) <= multiprocessors:
        return tile._replace(stages=DEEP_STAGES[tile.inputs])
    return tile


def _is_narrow(tokens: int, outputs: int, multiprocessors: int) -> bool:
    would_idle_the_card = 3 * triton.cdiv(outputs, USUAL_OUTPUTS) <= multiprocessors
    return outputs <= MOST_NARROW_OUTPUTS or (tokens <= MOST_NARROW_TOKENS and would_idle_the_card)


def _small_tile(tokens: int, outputs: int, format: WeightFormat, multiprocessors: int) -> Tile:
    inputs = 128 if format is WeightFormat.PLAIN else 256
    tile = Tile(tokens=16, outputs=USUAL_OUTPUTS, inputs=inputs, warps=4, stages=3)
    # Each tile of tokens reads the weights again, which pays only on multiprocessors that are idle.
    if tokens <= tile.tokens or _programs(tile, tokens, outputs) <= multiprocessors:
        return tile
    return tile._replace(tokens=32)


def _large_fp8_tile(tokens: int, outputs: int, multiprocessors: int) -> Tile:
    for tile in FP8_TILES:
        keeps_busy = _programs(tile, tokens, outputs) >= BUSY_SHARE * multiprocessors
        if tile.tokens <= tokens and keeps_busy:
            return tile
    return FP8_TILES[-1]


def _programs(tile: Tile, tokens: int, outputs: int) -> int:
    return int(triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs))
