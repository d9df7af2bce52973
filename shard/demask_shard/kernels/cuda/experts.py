"""Grouped expert products.

They are bound by reading weights, so only experts that have tokens are read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.pointwise import activate
from demask_shard.kernels.cuda.products import widen_weights
from demask_shard.kernels.cuda.tiles import Tile, stages_that_fit
from demask_shard.kernels.experts import ExpertOutputs, Routing
from demask_shard.kernels.weights import Weight

# The key is the bytes per weight. Each entry holds the mean tokens per expert up to which it
# applies, the tile of the gate and up product, and the tile of the down product. They come from
# benchmarks.tune_experts on an H100.
TILES = {
    # All of these must have two warps. With four, Triton multiplies widened FP8 weights with
    # another instruction and in another order, and a token's bits would depend on the size of its
    # step.
    1: [
        (2, Tile(8, 32, 256, 2, 3), Tile(16, 128, 128, 2, 3)),
        (16, Tile(16, 32, 256, 2, 3), Tile(32, 64, 128, 2, 3)),
        (48, Tile(32, 32, 128, 2, 3), Tile(64, 128, 64, 2, 3)),
        (float("inf"), Tile(64, 64, 64, 2, 3), Tile(64, 128, 64, 2, 3)),
    ],
    2: [
        (4, Tile(16, 64, 128, 4, 3), Tile(16, 128, 64, 4, 3)),
        (24, Tile(64, 64, 64, 4, 3), Tile(64, 128, 64, 4, 3)),
        (160, Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 4, 3)),
        (float("inf"), Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 4, 3)),
    ],
}
FLOAT32_TILE = Tile(64, 32, 32, 4, 1)


def run_experts(
    x: Tensor, gate_up: Weight, down: Weight, routing: Routing, activation: str = "silu"
) -> ExpertOutputs:
    tokens_per_expert = routing.weights.numel() / len(down.values)
    up_tile, down_tile = _choose_tiles(tokens_per_expert, x, down)
    hidden = grouped_product(x, gate_up, routing, up_tile, gated=True, activation=activation)
    results = grouped_product(hidden, down, routing, down_tile, gated=False)
    return ExpertOutputs(results.unflatten(0, routing.weights.shape), routing.weights)


def _choose_tiles(tokens_per_expert: float, x: Tensor, matrices: Weight) -> tuple[Tile, Tile]:
    if x.dtype == torch.float32:
        return FLOAT32_TILE, FLOAT32_TILE
    return next(
        (up, down)
        for limit, up, down in TILES[matrices.values.itemsize]
        if tokens_per_expert <= limit
    )


def grouped_product(
    x: Tensor, matrices: Weight, routing: Routing, tile: Tile, gated: bool, activation: str = "silu"
) -> Tensor:
    """One output row per pair.

    A gated product reads x by token and applies the activation; the other reads by pair.
    """
    tokens, choices = routing.weights.shape
    experts, rows, inputs = matrices.values.shape
    outputs = rows // 2 if gated else rows
    pairs = tokens * choices
    output = x.new_empty(pairs, outputs)
    most_tiles = min(experts, pairs) + pairs // tile.tokens
    weight_rows = 2 * tile.outputs if gated else tile.outputs
    stage_bytes = (weight_rows * matrices.values.itemsize + tile.tokens * x.itemsize) * tile.inputs
    _expert_product[(most_tiles * triton.cdiv(outputs, tile.outputs),)](
        x, matrices.values, matrices.scales, routing.pairs, routing.counts, output, tokens,
        EXPERTS=experts, INPUTS=inputs, OUTPUTS=outputs, CHOICES=choices, GATED=gated,
        GELU=activation == "gelu", PADDED_EXPERTS=triton.next_power_of_2(experts),
        TOKEN_TILE=tile.tokens, OUTPUT_TILE=tile.outputs, INPUT_TILE=tile.inputs,
        num_warps=tile.warps,
        num_stages=stages_that_fit(tile.stages, stage_bytes, x.device), launch_pdl=USE_PDL,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _expert_product(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, pairs: tl.tensor, counts: tl.tensor,
    output: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES: tl.constexpr,
    GATED: tl.constexpr, GELU: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    if GATED:
        await_inputs()
    output_tiles: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    expert, first, count = _find_tile(
        counts, tl.program_id(0) // output_tiles, EXPERTS, PADDED_EXPERTS, TOKEN_TILE
    )
    if not GATED:  # This product follows the gated one, so the routing was ready all along.
        await_inputs()
    if count <= 0:
        return

    row = tl.program_id(0) % output_tiles * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    weight_row = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + row % OUTPUTS
    work = (x, pairs + expert * tokens + first, count, weight_row, output, row)
    # Experts' loads differ widely, and a tile's empty columns cost as much arithmetic as the full
    # ones.
    if TOKEN_TILE >= 64 and count <= TOKEN_TILE // 4:
        _multiply_tile(
            work,
            weights,
            scales,
            INPUTS,
            OUTPUTS,
            CHOICES,
            GATED,
            GELU,
            TOKEN_TILE // 4,
            INPUT_TILE,
        )
    elif TOKEN_TILE >= 32 and count <= TOKEN_TILE // 2:
        _multiply_tile(
            work,
            weights,
            scales,
            INPUTS,
            OUTPUTS,
            CHOICES,
            GATED,
            GELU,
            TOKEN_TILE // 2,
            INPUT_TILE,
        )
    else:
        _multiply_tile(
            work, weights, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU, TOKEN_TILE, INPUT_TILE
        )


@triton.jit
def _find_tile(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds the expert that owns a tile.

    Returns the expert, the tile's start in that expert's list, and how many pairs there are from
    there.

    The last experts go first. They are the shared ones, whose many full tiles would leave the
    memory idle at the end.
    """
    expert = EXPERTS - 1 - tl.arange(0, PADDED_EXPERTS)
    count = tl.load(counts + expert, expert >= 0, 0)
    tiles = tl.cdiv(count, TOKEN_TILE)
    earlier = tl.cumsum(tiles) <= tile
    owner = EXPERTS - 1 - tl.sum(earlier.to(tl.int32))
    first = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TOKEN_TILE
    return owner, first, tl.load(counts + owner, owner >= 0, 0) - first


@triton.jit
def _multiply_tile(
    work: tl.tuple, weights: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, TOKENS: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    x, pairs, count, weight_row, output, row = work
    place = tl.arange(0, TOKENS)
    channel = tl.arange(0, INPUT_TILE)
    real = (place < count)[None, :]
    pair = tl.load(pairs + place, place < count, 0).to(tl.int64)[None, :]
    x_at = x + (pair // CHOICES if GATED else pair) * INPUTS + channel[:, None]
    weight_at = weights + weight_row[:, None] * INPUTS + channel[None, :]

    # Weights are the left operand: tensor cores want 64 rows there but take few columns, and tokens
    # are few.
    product = tl.zeros([row.shape[0], TOKENS], tl.float32)
    up = tl.zeros([row.shape[0], TOKENS], tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = channel < (INPUT_TILE if INPUTS % INPUT_TILE == 0 else INPUTS - start)
        activations = tl.load(x_at + start, inside[:, None] & real, 0.0)
        product = _accumulate(weight_at + start, inside[None, :], activations, product)
        if GATED:
            up = _accumulate(weight_at + OUTPUTS * INPUTS + start, inside[None, :], activations, up)
    if scales is not None:
        product *= tl.load(scales + weight_row)[:, None]
        if GATED:
            up *= tl.load(scales + weight_row + OUTPUTS)[:, None]
    if GATED:
        product = activate(product, GELU) * up
    # The next kernel reads this, so the weights that stream through the L2 cache should not push it
    # out.
    at = output + pair * OUTPUTS + row[:, None]
    wanted = real & (row[:, None] < OUTPUTS)
    tl.store(at, product, wanted, eviction_policy="evict_last")


@triton.jit
def _accumulate(
    weight_at: tl.tensor, inside: tl.tensor, x: tl.tensor, total: tl.tensor
) -> tl.tensor:
    weight = widen_weights(tl.load(weight_at, inside, 0.0), x.dtype)
    return tl.dot(weight, x, total, input_precision="ieee")
