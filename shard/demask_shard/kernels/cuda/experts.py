"""Grouped expert products.

They are bound by reading weights, so only experts that have tokens are read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.expert_tiles import FLOAT32_TILE, Product, choose_tile
from demask_shard.kernels.cuda.packed import accumulate_group, load_quarters
from demask_shard.kernels.cuda.pointwise import activate
from demask_shard.kernels.cuda.products import widen_weights
from demask_shard.kernels.cuda.rounding import round_rows
from demask_shard.kernels.cuda.tiles import Tile, stages_that_fit
from demask_shard.kernels.experts import ExpertOutputs, Routing
from demask_shard.kernels.packing import group_size
from demask_shard.kernels.weights import Weight, WeightFormat, multiplies_in_fp8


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
    tile: Tile | None = None,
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


def _tile_for(x: Tensor, matrices: Weight, routing: Routing, gated: bool) -> Tile:
    if x.dtype == torch.float32:
        return FLOAT32_TILE
    product = Product(matrices.format, matrices.shape[1:], gated)
    return choose_tile(product, routing.mean_load, x.device)


def fit_tile(tile: Tile, x: Tensor, matrices: Weight, gated: bool) -> Tile:
    """Sets the tile's inputs to the size of a packed group, and limits its stages to what fits."""
    inputs = matrices.shape[-1]
    if matrices.format is WeightFormat.PACKED:
        packed_group = group_size(inputs)
        assert packed_group
        tile = tile._replace(inputs=packed_group)
    bytes_per_weight = matrices.values[0, 0].nbytes / inputs
    weight_rows = 2 * tile.outputs if gated else tile.outputs
    stage_bytes = int(weight_rows * bytes_per_weight + tile.tokens * x.itemsize) * tile.inputs
    return tile._replace(stages=stages_that_fit(tile.stages, stage_bytes, x.device))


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
    expert, first, count = _find_tile(
        counts, tl.program_id(0) // output_tiles, EXPERTS, PADDED_EXPERTS, TOKEN_TILE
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
        _multiply_tile(
            work, x_scales, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU,
            TOKEN_TILE // 4, INPUT_TILE,
        )  # fmt: skip
    elif TOKEN_TILE >= 32 and count <= TOKEN_TILE // 2:
        _multiply_tile(
            work, x_scales, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU,
            TOKEN_TILE // 2, INPUT_TILE,
        )  # fmt: skip
    else:
        _multiply_tile(
            work, x_scales, scales, INPUTS, OUTPUTS, CHOICES, GATED, GELU, TOKEN_TILE, INPUT_TILE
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
    work: tl.tuple, x_scales: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, TOKENS: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    x, weights, pairs, count, weight_row, output, row = work
    place = tl.arange(0, TOKENS)
    real = (place < count)[None, :]
    pair = tl.load(pairs + place, place < count, 0).to(tl.int64)[None, :]
    x_row = pair // CHOICES if GATED else pair

    # Weights are the left operand: tensor cores want 64 rows there but take few columns, and tokens
    # are few.
    operands = (weights, weight_row[:, None], x + x_row * INPUTS, real)
    if weights.dtype.element_ty == tl.int16:
        product, up = _sum_packed(operands, INPUTS, OUTPUTS, GATED, INPUT_TILE)
    else:
        product, up = _sum_plain(operands, INPUTS, OUTPUTS, GATED, INPUT_TILE)
    if scales is not None:
        product *= tl.load(scales + weight_row)[:, None]
        if GATED:
            up *= tl.load(scales + weight_row + OUTPUTS)[:, None]
    if x_scales is not None:
        x_scale = tl.load(x_scales + x_row)
        product *= x_scale
        up *= x_scale
    if GATED:
        product = activate(product, GELU) * up
    # The next kernel reads this, so the weights that stream through the L2 cache should not push it
    # out.
    at = output + pair * OUTPUTS + row[:, None]
    wanted = real & (row[:, None] < OUTPUTS)
    tl.store(at, product, wanted, eviction_policy="evict_last")


@triton.jit
def _sum_plain(
    operands: tl.tuple, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The [outputs, tokens] products with the given rows, and if it is gated with their up rows."""
    weights, weight_row, x_rows, real = operands
    channel = tl.arange(0, INPUT_TILE)
    x_at = x_rows + channel[:, None]
    weight_at = weights + weight_row * INPUTS + channel[None, :]
    product = tl.zeros([weight_row.shape[0], real.shape[1]], tl.float32)
    up = tl.zeros_like(product)
    for start in range(0, INPUTS, INPUT_TILE):
        inside = channel < (INPUT_TILE if INPUTS % INPUT_TILE == 0 else INPUTS - start)
        activations = tl.load(x_at + start, inside[:, None] & real, 0.0)
        product = _accumulate(weight_at + start, inside[None, :], activations, product)
        if GATED:
            up = _accumulate(weight_at + OUTPUTS * INPUTS + start, inside[None, :], activations, up)
    return product, up


@triton.jit
def _sum_packed(
    operands: tl.tuple, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """As `_sum_plain`, for packed weights."""
    words, weight_row, x_rows, real = operands
    row_words: tl.constexpr = INPUTS // 4 * 3
    group_words: tl.constexpr = GROUP // 4 * 3
    channel = tl.arange(0, GROUP // 4)
    x_at = x_rows + channel[:, None]
    word_at = words + weight_row * row_words + channel[None, :]
    product = tl.zeros([weight_row.shape[0], real.shape[1]], tl.float32)
    up = tl.zeros_like(product)
    for group in range(INPUTS // GROUP):
        activations = load_quarters(x_at + group * GROUP, real)
        group_at = word_at + group * group_words
        product = accumulate_group(group_at, activations, product)
        if GATED:
            up = accumulate_group(group_at + OUTPUTS * row_words, activations, up)
    return product, up


@triton.jit
def _accumulate(
    weight_at: tl.tensor, inside: tl.tensor, x: tl.tensor, total: tl.tensor
) -> tl.tensor:
    weight = widen_weights(tl.load(weight_at, inside, 0.0), x.dtype)
    return tl.dot(weight, x, total, input_precision="ieee")
