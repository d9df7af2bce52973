"""Dense matrix products that give a row the same bits in a batch of any size."""

import logging
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.tiles import Tile, microseconds, stages_that_fit
from demask_shard.kernels.weights import Weight

log = logging.getLogger(__name__)

TILE = Tile(tokens=64, outputs=64, inputs=64, warps=4, stages=4)
FLOAT32_TILE = Tile(tokens=32, outputs=32, inputs=32, warps=4, stages=1)
FEWEST_CUBLAS_ROWS = 32
# Without split-K, cuBLAS is sometimes ten times too slow for a product of few rows. So such a
# product *races*: cuBLAS is timed against these small tiles, once for each shape.
SMALL_TILES = [Tile(32, 16, 256, 2, 4), Tile(32, 32, 256, 4, 5)]
MOST_RACED_ROWS = 512
MOST_RACED_OUTPUTS = 8192
RACE_BYTES = 512 << 20  # beside the matrix. Most of it serves to clear the L2 cache.
WINNING_SHARE = 0.75  # of cuBLAS's time. A narrower lead may be noise.
# `expected_embeddings` sums this many slices apart, or its few outputs would idle the card.
VOCAB_SLICES = 16


def fix_cublas_summation_order() -> None:
    """Forbids split-K, which cuBLAS would choose by the number of rows.

    It holds for the whole process.
    """
    # Only cuBLASLt can be told so.
    # Choosing it here prints a warning, which servers avoid by a variable.
    if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
        torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def linear(x: Tensor, weight: Weight) -> Tensor:
    return _product(x, weight, x.dtype, _choose_tile(x, weight, x.dtype))


def linear_float32(x: Tensor, weight: Weight) -> Tensor:
    # Tensor cores multiply 16-bit operands exactly and add in float32, so upcasting first would
    # gain nothing.
    return _product(x, weight, torch.float32, _choose_tile(x, weight, torch.float32))


def expected_embeddings(probabilities: Tensor, embedding: Tensor) -> Tensor:
    tile = _usual_tile(probabilities)
    slices = _multiply(probabilities, embedding, None, torch.float32, tile, VOCAB_SLICES)
    # A running sum has one order, where `sum` chooses its own by the tensor's size.
    return slices.cumsum(0)[-1].to(embedding.dtype)


def _product(x: Tensor, weight: Weight, dtype: torch.dtype, tile: Tile | None) -> Tensor:
    """Without a tile, cuBLAS computes it."""
    if tile:
        return _multiply(x, weight.values.T, weight.scales, dtype, tile)[0]
    if dtype == x.dtype:
        return torch.mm(x, weight.values.T)
    return torch.mm(x, weight.values.T, out_dtype=dtype)


def _usual_tile(x: Tensor) -> Tile:
    return FLOAT32_TILE if x.dtype == torch.float32 else TILE


def _choose_tile(x: Tensor, weight: Weight, dtype: torch.dtype) -> Tile | None:
    if not _suits_cublas(x, weight):
        return _usual_tile(x)
    if not x.is_cuda or len(x) > MOST_RACED_ROWS or len(weight.values) > MOST_RACED_OUTPUTS:
        return None
    # A graph's step runs once before it is captured, so no race falls into a capture.
    # Other steps round up to the graphs' sizes, and so find their races already run.
    stride = 32 if len(x) <= 128 else 64
    rows = triton.cdiv(len(x), stride) * stride
    return _race(rows, weight.values.shape, x.dtype, dtype, x.device)


@cache
def _race(
    rows: int,
    shape: torch.Size,
    dtype: torch.dtype,
    result_dtype: torch.dtype,
    device: torch.device,
) -> Tile | None:
    """The small tile that clearly beats cuBLAS, if one does and gives the same bits."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < RACE_BYTES + shape.numel() * dtype.itemsize:
        log.warning("no memory is free to time a product of %s, which may be slow", list(shape))
        return None
    x = torch.randn(rows, shape[1], dtype=dtype, device=device)
    multiply = partial(_product, x, Weight(x.new_empty(shape).normal_()), result_dtype)
    tiles = [tile for tile in SMALL_TILES if torch.equal(multiply(tile), multiply(None))]
    time_to_beat = WINNING_SHARE * microseconds(partial(multiply, None))
    times = {tile: microseconds(partial(multiply, tile)) for tile in tiles}
    winners = [tile for tile in tiles if times[tile] < time_to_beat]
    return min(winners, key=times.__getitem__, default=None)


def _suits_cublas(x: Tensor, weight: Weight) -> bool:
    """Whether cuBLAS would add in the same order as Triton's dot.

    Without split-K, its tensor-core kernels add in the order of the inputs, exactly as that dot
    does.

    In float32, and for a few rows or unaligned ones, it may choose kernels that add in other
    orders.
    """
    outputs, inputs = weight.values.shape
    is_aligned = outputs % 8 == 0 and inputs % 8 == 0
    return x.itemsize == 2 and weight.scales is None and len(x) >= FEWEST_CUBLAS_ROWS and is_aligned


def _multiply(
    x: Tensor,
    matrix: Tensor,
    scales: Tensor | None,
    dtype: torch.dtype,
    tile: Tile,
    slices: int = 1,
) -> Tensor:
    """Multiplies [T, inputs] by [inputs, outputs].

    Returns the product of each slice of the inputs.
    """
    tokens = len(x)
    inputs, outputs = matrix.shape
    stage_bytes = (tile.tokens + tile.outputs) * tile.inputs * x.itemsize
    products = x.new_empty(slices, tokens, outputs, dtype=dtype)
    _multiply_tile[(triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs), slices)](
        x, matrix, scales, products, tokens,
        INPUTS=inputs, OUTPUTS=outputs,
        SLICE=triton.cdiv(inputs, slices * tile.inputs) * tile.inputs, TOKEN_STRIDE=x.stride(0),
        INPUT_STRIDE=matrix.stride(0), OUTPUT_STRIDE=matrix.stride(1), TOKEN_TILE=tile.tokens,
        OUTPUT_TILE=tile.outputs, INPUT_TILE=tile.inputs, num_warps=tile.warps,
        num_stages=stages_that_fit(tile.stages, stage_bytes, x.device),
    )  # fmt: skip
    return products


@triton.jit(do_not_specialize=["tokens"])
def _multiply_tile(
    x: tl.tensor, matrix: tl.tensor, scales: tl.tensor, products: tl.tensor, tokens: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SLICE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    TOKEN_TILE: tl.constexpr, OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)).to(tl.int64)[None, :]
    input_slice = tl.program_id(2).to(tl.int64)

    product = tl.zeros([TOKEN_TILE, OUTPUT_TILE], tl.float32)
    for start in range(0, SLICE, INPUT_TILE):
        channel = input_slice * SLICE + start + tl.arange(0, INPUT_TILE)
        inside = channel < INPUTS
        left_at = x + token * TOKEN_STRIDE + channel[None, :]
        left = tl.load(left_at, (token < tokens) & inside[None, :], 0.0)
        right_at = matrix + channel[:, None] * INPUT_STRIDE + output * OUTPUT_STRIDE
        right = tl.load(right_at, inside[:, None] & (output < OUTPUTS), 0.0)
        product = tl.dot(left, widen_weights(right, left.dtype), product, input_precision="ieee")
    if scales is not None:
        product *= tl.load(scales + output, output < OUTPUTS)
    at = products + (input_slice * tokens + token) * OUTPUTS + output
    tl.store(at, product, (token < tokens) & (output < OUTPUTS))


@triton.jit
def widen_weights(weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if weights.dtype != dtype:
        # The direct way from FP8 to bfloat16 takes slower instructions than this detour.
        weights = weights.to(tl.float16).to(tl.float32).to(dtype)
    return weights
