"""The kernel for dense products, with weights of any format. `products` says when it is used."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.pointwise import activate
from demask_shard.kernels.cuda.rounding import round_rows
from demask_shard.kernels.cuda.tile_product import fit_tile, multiply_tile
from demask_shard.kernels.cuda.tiles import Tile
from demask_shard.kernels.weights import Weight, multiplies_in_fp8

# Programs that run at the same time cover this many tiles of tokens, so that both operands come
# from the L2 cache.
TOKEN_TILES_PER_BAND = tl.constexpr(8)


def dense_product(
    x: Tensor, weight: Weight, dtype: torch.dtype, tile: Tile, activation: str | None = None
) -> Tensor:
    """With an activation, the weight's first half of rows gates its second half."""
    rows, inputs = weight.shape
    gated = activation is not None
    outputs = rows // 2 if gated else rows
    output = x.new_empty(len(x), outputs, dtype=dtype)
    x_scales = None
    if multiplies_in_fp8(x, weight):
        x, x_scales = round_rows(x)

    tile = fit_tile(tile, x, weight, gated)
    token_tiles = triton.cdiv(len(x), tile.tokens)
    _dense_product[(token_tiles, triton.cdiv(outputs, tile.outputs))](
        x, x_scales, weight.values, weight.scales, output, len(x),
        X_STRIDE=x.stride(0), INPUTS=inputs, OUTPUTS=outputs, GATED=gated,
        GELU=activation == "gelu", TOKEN_TILE=tile.tokens, OUTPUT_TILE=tile.outputs,
        INPUT_TILE=tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=USE_PDL,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _dense_product(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, output: tl.tensor,
    tokens: int,
    X_STRIDE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, TOKEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    token_tiles, output_tiles = tl.num_programs(0), tl.num_programs(1)
    program = tl.program_id(1) * token_tiles + tl.program_id(0)
    token_tile, output_tile = tl.swizzle2d(
        program // output_tiles, program % output_tiles, token_tiles, output_tiles,
        TOKEN_TILES_PER_BAND,
    )  # fmt: skip
    token = (token_tile * TOKEN_TILE + tl.arange(0, TOKEN_TILE)).to(tl.int64)
    row = output_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    weight_row = (row % OUTPUTS).to(tl.int64)
    await_inputs()

    real = token < tokens
    product, up = multiply_tile(
        weights, scales, weight_row, x, x_scales, token, real, X_STRIDE,
        INPUTS, OUTPUTS, GATED, INPUT_TILE,
    )  # fmt: skip
    if GATED:
        # Both are rounded first, as they are where cuBLAS computes them.
        dtype = output.dtype.element_ty
        product = activate(product.to(dtype).to(tl.float32), GELU) * up.to(dtype).to(tl.float32)
    at = output + token[None, :] * OUTPUTS + row[:, None]
    tl.store(at, product, real[None, :] & (row[:, None] < OUTPUTS))
