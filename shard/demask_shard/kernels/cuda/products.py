"""Dense matrix products that give a row the same bits in a batch of any size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.tiles import Tile, stages_that_fit
from demask_shard.kernels.weights import Weight

TILE = Tile(tokens=64, outputs=64, inputs=64, warps=4, stages=4)
FLOAT32_TILE = Tile(tokens=32, outputs=32, inputs=32, warps=4, stages=1)
FEWEST_CUBLAS_ROWS = 32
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
    if _suits_cublas(x, weight):
        return torch.mm(x, weight.values.T)
    return _multiply(x, weight.values.T, weight.scales, x.dtype)[0]


def linear_float32(x: Tensor, weight: Weight) -> Tensor:
    # Tensor cores multiply 16-bit operands exactly and add in float32, so upcasting first would
    # gain nothing.
    if _suits_cublas(x, weight):
        return torch.mm(x, weight.values.T, out_dtype=torch.float32)
    return _multiply(x, weight.values.T, weight.scales, torch.float32)[0]


def expected_embeddings(probabilities: Tensor, embedding: Tensor) -> Tensor:
    slices = _multiply(probabilities, embedding, None, torch.float32, VOCAB_SLICES)
    # A running sum has one order, where `sum` chooses its own by the tensor's size.
    return slices.cumsum(0)[-1].to(embedding.dtype)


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
    x: Tensor, matrix: Tensor, scales: Tensor | None, dtype: torch.dtype, slices: int = 1
) -> Tensor:
    """Multiplies [T, inputs] by [inputs, outputs].

    Returns the product of each slice of the inputs.
    """
    tokens = len(x)
    inputs, outputs = matrix.shape
    tile = FLOAT32_TILE if x.dtype == torch.float32 else TILE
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
