"""Dense matrix products that give a row the same bits in a batch of any size.

cuBLAS takes large steps of 16-bit weights, and our own kernel takes the rest.
"""

import logging
from functools import cache, partial

import torch
import triton
from torch import Tensor

from demask_shard.kernels.cuda.dense import dense_product
from demask_shard.kernels.cuda.dense_tiles import MOST_NARROW_OUTPUTS, choose_tile
from demask_shard.kernels.cuda.pointwise import gate
from demask_shard.kernels.cuda.tiles import Tile, microseconds
from demask_shard.kernels.weights import MOST_SMALL_ROWS, Weight

log = logging.getLogger(__name__)

MOST_NARROW_ROWS = 256  # Up to here, our kernel is the faster for a router.
# Without split-K, cuBLAS is sometimes ten times too slow for a product of few rows. So such a
# product *races*: cuBLAS is timed against our own kernel, once for each shape.
RACING_TILES = [Tile(32, 64, 128, 4, 8), Tile(64, 64, 128, 4, 6)]
MOST_RACED_ROWS = 512
MOST_RACED_OUTPUTS = 8192
RACE_BYTES = 512 << 20  # beside the matrix. Most of it serves to clear the L2 cache.
WINNING_SHARE = 0.75  # of cuBLAS's time. A narrower lead may be noise.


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
    return _product(x, weight, x.dtype, _own_tile(x, weight, x.dtype))


def linear_float32(x: Tensor, weight: Weight) -> Tensor:
    # Tensor cores multiply 16-bit operands exactly and add in float32, so upcasting first would
    # gain nothing.
    return _product(x, weight, torch.float32, _own_tile(x, weight, torch.float32))


def gated_linear(x: Tensor, weight: Weight, activation: str) -> Tensor:
    if _suits_cublas(x, weight):  # cuBLAS cannot apply the gate.
        return gate(linear(x, weight), activation)
    return dense_product(x, weight, x.dtype, choose_tile(x, weight), activation)


def _product(x: Tensor, weight: Weight, dtype: torch.dtype, tile: Tile | None) -> Tensor:
    """Without a tile, cuBLAS computes it."""
    if tile:
        return dense_product(x, weight, dtype, tile)
    if dtype == x.dtype:
        return torch.mm(x, weight.values.T)
    return torch.mm(x, weight.values.T, out_dtype=dtype)


def _own_tile(x: Tensor, weight: Weight, dtype: torch.dtype) -> Tile | None:
    """Our kernel's tile, or None to use cuBLAS."""
    is_narrow = len(weight.values) <= MOST_NARROW_OUTPUTS and len(x) <= MOST_NARROW_ROWS
    if is_narrow or not _suits_cublas(x, weight):
        return choose_tile(x, weight)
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
    """The tile that clearly beats cuBLAS, if one does and gives the same bits."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < RACE_BYTES + shape.numel() * dtype.itemsize:
        log.warning("no memory is free to time a product of %s, which may be slow", list(shape))
        return None
    x = torch.randn(rows, shape[1], dtype=dtype, device=device)
    multiply = partial(_product, x, Weight(x.new_empty(shape).normal_()), result_dtype)
    tiles = [tile for tile in RACING_TILES if torch.equal(multiply(tile), multiply(None))]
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
    return x.itemsize == 2 and weight.scales is None and len(x) > MOST_SMALL_ROWS and is_aligned
