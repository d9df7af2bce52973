"""Grouped expert products.

They are bound by reading weights, so only experts that have tokens are read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.expert_tasks import find_tile, list_tile_ends
from demask_shard.kernels.cuda.expert_tiles import FLOAT32_TILE, ExpertTile, Product, choose_tile
from demask_shard.kernels.cuda.pointwise import activate
from demask_shard.kernels.cuda.rounding import round_rows
from demask_shard.kernels.cuda.tile_product import fit_tile, multiply_tile
from demask_shard.kernels.cuda.tiles import PersistentTile
from demask_shard.kernels.experts import ExpertOutputs, Routing
from demask_shard.kernels.weights import Weight, multiplies_in_fp8


def run_experts(
    x: Tensor, gate_up: Weight, down: Weight, routing: Routing, activation: str = "silu"
) -> ExpertOutputs:
    hidden = grouped_product(x, gate_up, routing, gated=True, activation=activation)
    results = grouped_product(hidden, down, routing, gated=False)
    return ExpertOutputs(results.unflatten(0, routing.weights.shape), routing.weights)


def grouped_product(
    x: Tensor,
    matrices: Weight,
    routing: Routing,
    gated: bool,
    activation: str = "silu",
    tile: ExpertTile | None = None,
) -> Tensor:
    """One output row per pair.

    A gated product reads x by token and applies the activation; the other reads by pair.
    """
    tokens, choices = routing.weights.shape
    experts, rows, inputs = matrices.shape
    outputs = rows // 2 if gated else rows
    pairs = tokens * choices
    output = x.new_empty(pairs, outputs)
    tile = tile or _tile_for(x, matrices, routing, gated)
    x_scales = None
    if multiplies_in_fp8(x, matrices):
        x, x_scales = round_rows(x)

    if isinstance(tile, PersistentTile):
        # Under another release of Triton, even this import might fail.
        from demask_shard.kernels.cuda.hopper.experts import multiply_persistently

        multiply_persistently(x, x_scales, matrices, routing, output, gated, activation, tile)
        return output

    tile = fit_tile(tile, x, matrices, gated)
    most_tiles = min(experts, pairs) + pairs // tile.tokens
    _expert_product[(most_tiles * triton.cdiv(outputs, tile.outputs),)](
        x, x_scales, matrices.values, matrices.scales, routing.pairs, routing.counts, output,
        tokens, EXPERTS=experts, INPUTS=inputs, OUTPUTS=outputs, CHOICES=choices, GATED=gated,
        GELU=activation == "gelu", PADDED_EXPERTS=triton.next_power_of_2(experts),
        TOKEN_TILE=tile.tokens, OUTPUT_TILE=tile.outputs, INPUT_TILE=tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=USE_PDL,
    )  # fmt: skip
    return output


def _tile_for(x: Tensor, matrices: Weight, routing: Routing, gated: bool) -> ExpertTile:
    if x.dtype == torch.float32:
        return FLOAT32_TILE
    product = Product(matrices.format, matrices.shape[1:], gated)
    return choose_tile(product, routing.mean_load, x.device)


@triton.jit(do_not_specialize=["tokens"])
def _expert_product(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, pairs: tl.tensor,
    counts: tl.tensor, output: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES: tl.constexpr,
    GATED: tl.constexpr, GELU: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    if GATED:
        await_inputs()
    output_tiles: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    tile_ends = list_tile_ends(counts, tl.arange(0, PADDED_EXPERTS), EXPERTS, TOKEN_TILE)
    expert, first, count = find_tile(
        counts, tile_ends, tl.program_id(0) // output_tiles, EXPERTS, TOKEN_TILE
    )
    if not GATED:  # This product follows the gated one, so the routing was ready all along.
        await_inputs()
    if count <= 0:
        return

    row = tl.program_id(0) % output_tiles * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    weight_row = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + row % OUTPUTS
    work = (x, weights, pairs + expert * tokens + first, count, weight_row, output, row)
    # Experts' loads differ widely, and a tile's empty columns cost as much arithmetic as the full
    # ones.
    if TOKEN_TILE >= 64 and count <= TOKEN_TILE // 4:
        _multiply_pairs(
            work, x_scales, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU,
            TOKEN_TILE // 4, INPUT_TILE,
        )  # fmt: skip
    elif TOKEN_TILE >= 32 and count <= TOKEN_TILE // 2:
        _multiply_pairs(
            work, x_scales, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU,
            TOKEN_TILE // 2, INPUT_TILE,
        )  # fmt: skip
    else:
        _multiply_pairs(
            work, x_scales, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU, TOKEN_TILE, INPUT_TILE
        )


@triton.jit
def _multiply_pairs(
    work: tl.tuple, x_scales: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, TOKENS: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    x, weights, pairs, count, weight_row, output, row = work
    place = tl.arange(0, TOKENS)
    real = place < count
    pair = tl.load(pairs + place, real, 0).to(tl.int64)
    x_row = pair // CHOICES if GATED else pair
    product, up = multiply_tile(
        weights, scales, weight_row, x, x_scales, x_row, real, INPUTS,
        INPUTS, OUTPUTS, GATED, INPUT_TILE,
    )  # fmt: skip
    if GATED:
        product = activate(product, GELU) * up
    # The next kernel reads this, so the weights that stream through the L2 cache should not push it
    # out.
    at = output + pair[None, :] * OUTPUTS + row[:, None]
    wanted = real[None, :] & (row[:, None] < OUTPUTS)
    tl.store(at, product, wanted, eviction_policy="evict_last")
