"""Grouped expert products. They are bound by reading weights, so only experts that have tokens are read."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.routing import Routing


class Tile(NamedTuple):
    """The share of one product that a program computes."""

    tokens: int
    outputs: int
    inputs: int  # channels per round of its loop
    warps: int
    stages: int


# (mean tokens per expert up to which it applies, gate and up tile, down tile), from benchmarks.tune_experts on an H100.
TILES = [
    (4, Tile(16, 64, 128, 4, 3), Tile(16, 128, 64, 4, 3)),
    (96, Tile(64, 64, 64, 4, 3), Tile(64, 128, 64, 4, 3)),
    (float("inf"), Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 4, 3)),
]
FLOAT32_TILE = Tile(16, 32, 32, 4, 1)


def run_experts(x: Tensor, gate_up: Tensor, down: Tensor, routing: Routing) -> Tensor:
    tokens, width = x.shape
    choices = routing.weights.shape[1]
    up_tile, down_tile = _choose_tiles(tokens * choices / len(down), x.dtype)
    hidden = grouped_product(x, gate_up, routing, up_tile, gated=True)
    results = grouped_product(hidden, down, routing, down_tile, gated=False)
    output = torch.empty_like(x)
    _sum_choices[(tokens, triton.cdiv(width, 512))](
        results, routing.weights, output, WIDTH=width, CHOICES=choices, PADDED_CHOICES=triton.next_power_of_2(choices),
        CHUNK=512, num_warps=2,
    )  # fmt: skip
    return output


def _choose_tiles(tokens_per_expert: float, dtype: torch.dtype) -> tuple[Tile, Tile]:
    if dtype == torch.float32:
        return FLOAT32_TILE, FLOAT32_TILE
    return next((up, down) for limit, up, down in TILES if tokens_per_expert <= limit)


def grouped_product(x: Tensor, weights: Tensor, routing: Routing, tile: Tile, gated: bool) -> Tensor:
    """One output row per pair. A gated product reads x by token and applies the activation; the other reads by pair."""
    tokens, choices = routing.weights.shape
    experts, rows, inputs = weights.shape
    outputs = rows // 2 if gated else rows
    pairs = tokens * choices
    output = x.new_empty(pairs, outputs)
    most_tiles = min(experts, pairs) + pairs // tile.tokens
    _multiply[(most_tiles * triton.cdiv(outputs, tile.outputs),)](
        x, weights, routing.pairs, routing.counts, output, tokens,
        EXPERTS=experts, INPUTS=inputs, OUTPUTS=outputs, CHOICES=choices, GATED=gated,
        PADDED_EXPERTS=triton.next_power_of_2(experts), TOKEN_TILE=tile.tokens, OUTPUT_TILE=tile.outputs,
        INPUT_TILE=tile.inputs, num_warps=tile.warps, num_stages=_stages_that_fit(tile, x, gated),
    )  # fmt: skip
    return output


def _stages_that_fit(tile: Tile, x: Tensor, gated: bool) -> int:
    """Other cards have less shared memory than the one that the tiles were tuned on."""
    if not x.is_cuda:  # Triton's interpreter
        return tile.stages
    stage_bytes = (tile.outputs * (2 if gated else 1) + tile.tokens) * tile.inputs * x.element_size()
    available: int = torch.cuda.get_device_properties(x.device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    return max(1, min(tile.stages, available // stage_bytes))


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor, weights: tl.tensor, pairs: tl.tensor, counts: tl.tensor, output: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES: tl.constexpr, GATED: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr, TOKEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    output_tiles: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    expert, first, count = _find_tile(counts, tl.program_id(0) // output_tiles, EXPERTS, PADDED_EXPERTS, TOKEN_TILE)
    if count == 0:
        return

    place = first + tl.arange(0, TOKEN_TILE)
    real = (place < count)[None, :]
    pair = tl.load(pairs + expert * tokens + place, place < count, 0).to(tl.int64)[None, :]
    row = (tl.program_id(0) % output_tiles * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[:, None]
    channel = tl.arange(0, INPUT_TILE)
    x_at = x + (pair // CHOICES if GATED else pair) * INPUTS + channel[:, None]
    weight_row = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + row % OUTPUTS
    weight_at = weights + weight_row * INPUTS + channel[None, :]

    # Weights are the left operand: tensor cores want 64 rows there but take few columns, and tokens are few.
    product = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    up = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = channel < (INPUT_TILE if INPUTS % INPUT_TILE == 0 else INPUTS - start)
        piece = tl.load(x_at + start, inside[:, None] & real, 0.0)
        product = tl.dot(tl.load(weight_at + start, inside[None, :], 0.0), piece, product, input_precision="ieee")
        if GATED:
            up_weight = tl.load(weight_at + OUTPUTS * INPUTS + start, inside[None, :], 0.0)
            up = tl.dot(up_weight, piece, up, input_precision="ieee")
    if GATED:
        product = product * tl.sigmoid(product) * up
    tl.store(output + pair * OUTPUTS + row, product, real & (row < OUTPUTS))


@triton.jit
def _find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOKEN_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert that owns a tile, the tile's start in that expert's list, and the list's length (0 past the end)."""
    expert = tl.arange(0, PADDED_EXPERTS)
    count = tl.load(counts + expert, expert < EXPERTS, 0)
    tiles = tl.cdiv(count, TOKEN_TILE)
    earlier = tl.cumsum(tiles) <= tile
    owner = tl.sum(earlier.to(tl.int32))
    first = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TOKEN_TILE
    return owner, first, tl.load(counts + owner, owner < EXPERTS, 0)


@triton.jit
def _sum_choices(
    results: tl.tensor, weights: tl.tensor, output: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    choice = tl.arange(0, PADDED_CHOICES)[:, None]
    pair = token * CHOICES + choice
    weight = tl.load(weights + pair, choice < CHOICES, 0.0)
    computed = (weight != 0) & (channel < WIDTH)[None, :]
    result = tl.load(results + pair * WIDTH + channel[None, :], computed, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + channel, tl.sum(weight * result, 0), channel < WIDTH)
