"""The kernel for dense products, with weights of any format. `products` says when it is used."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs, prefetch
from demask_shard.kernels.cuda.pointwise import activate
from demask_shard.kernels.cuda.rounding import round_rows
from demask_shard.kernels.cuda.tile_product import fit_tile, multiply_tile, row_starts
from demask_shard.kernels.cuda.tiles import Tile
from demask_shard.kernels.weights import Weight, multiplies_in_fp8

# Programs that run at the same time cover this many tiles of tokens, so that both operands come
# from the L2 cache.
TOKEN_TILES_PER_BAND = tl.constexpr(8)
# The tensor cores give a thread results that lie 8 rows apart. So a gated tile takes 8 rows of the
# gate and 8 of the up projection in turn, and each gate meets its value in one thread.
INTERLEAVE = tl.constexpr(8)
# About this many bytes arrive from memory while the preceding norm runs. Prefetching more would
# delay the loads that the first rounds wait for.
PREFETCH_BUDGET = 4 << 20
CACHE_LINE = 128  # bytes
# No tile's program has more threads than this. Each gets its own address to prefetch: with fewer
# addresses, Triton would give several threads the same one.
MOST_THREADS = tl.constexpr(256)


def dense_product(
    x: Tensor, weight: Weight, dtype: torch.dtype, tile: Tile, activation: str | None = None
) -> Tensor:
    """With an activation, the weight's first half of rows gates its second half.

    A tile's `outputs` then count the rows of both halves.
    """
    rows, inputs = weight.shape
    gated = activation is not None
    outputs = rows // 2 if gated else rows
    output = x.new_empty(len(x), outputs, dtype=dtype)
    x_scales = None
    if multiplies_in_fp8(x, weight):
        x, x_scales = round_rows(x)

    tile = fit_tile(tile, x, weight, gated=False)  # The tile already counts both halves.
    token_tiles = triton.cdiv(len(x), tile.tokens)
    _dense_product[(token_tiles, triton.cdiv(rows, tile.outputs))](
        x, x_scales, weight.values, weight.scales, output, len(x),
        X_STRIDE=x.stride(0), INPUTS=inputs, OUTPUTS=outputs, GATED=gated,
        GELU=activation == "gelu", TOKEN_TILE=tile.tokens, OUTPUT_TILE=tile.outputs,
        INPUT_TILE=tile.inputs, PREFETCH_PER_ROW=_prefetch_per_row(weight),
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=USE_PDL,
    )  # fmt: skip
    return output


def _prefetch_per_row(weight: Weight) -> int:
    """How many bytes at each row's start are fetched while the previous kernel runs."""
    rows, row_length = weight.values.shape
    row_bytes = row_length * weight.values.itemsize
    if row_bytes % 16:
        return 0
    return min(row_bytes, PREFETCH_BUDGET // rows // CACHE_LINE * CACHE_LINE)


@triton.jit(do_not_specialize=["tokens"])
def _dense_product(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, output: tl.tensor,
    tokens: int,
    X_STRIDE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    GELU: tl.constexpr, TOKEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr, PREFETCH_PER_ROW: tl.constexpr,
) -> None:  # fmt: skip
    token_tiles, output_tiles = tl.num_programs(0), tl.num_programs(1)
    program = tl.program_id(1) * token_tiles + tl.program_id(0)
    token_tile, output_tile = tl.swizzle2d(
        program // output_tiles, program % output_tiles, token_tiles, output_tiles,
        TOKEN_TILES_PER_BAND,
    )  # fmt: skip
    token = (token_tile * TOKEN_TILE + tl.arange(0, TOKEN_TILE)).to(tl.int64)
    if PREFETCH_PER_ROW and token_tile == 0:
        thread = tl.arange(0, MOST_THREADS)
        rows = _weight_rows(output_tile * OUTPUT_TILE + thread, OUTPUTS, GATED)
        prefetch(row_starts(weights, rows, INPUTS), PREFETCH_PER_ROW, thread < OUTPUT_TILE)
    weight_row = _weight_rows(output_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE), OUTPUTS, GATED)
    await_inputs()

    real = token < tokens
    # `weight_row` already holds both halves of a gated weight, so one ungated product covers them.
    product, _ = multiply_tile(
        weights, scales, weight_row, x, x_scales, token, real, X_STRIDE,
        INPUTS, OUTPUTS, False, INPUT_TILE,
    )  # fmt: skip
    if GATED:
        # Both are rounded first, as they are where cuBLAS computes them.
        gate, up = _separate_gate_and_up(product.to(output.dtype.element_ty).to(tl.float32))
        product = activate(gate, GELU) * up
    row = output_tile * product.shape[0] + tl.arange(0, product.shape[0])
    at = output + token[None, :] * OUTPUTS + row[:, None]
    tl.store(at, product, real[None, :] & (row[:, None] < OUTPUTS))


@triton.jit
def _weight_rows(place: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight's rows at these places of the tiles. Places past the end wrap around."""
    place = place.to(tl.int64)
    if GATED:
        turn = place // INTERLEAVE  # The gate has the even turns.
        output = turn // 2 * INTERLEAVE + place % INTERLEAVE
        return turn % 2 * OUTPUTS + output % OUTPUTS
    else:
        return place % OUTPUTS


@triton.jit
def _separate_gate_and_up(product: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Undoes the interleaving of a gated tile's [rows, tokens] results."""
    outputs: tl.constexpr = product.shape[0] // 2
    tokens: tl.constexpr = product.shape[1]
    turns = product.reshape(outputs // INTERLEAVE, 2, INTERLEAVE, tokens)
    return turns.permute(0, 2, 3, 1).reshape(outputs, tokens, 2).split()
