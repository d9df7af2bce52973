"""Rounds activations to FP8. Each token has its own scale, so no neighbour changes its bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.weights import FP8

LARGEST_FP8 = tl.constexpr(torch.finfo(FP8).max)
SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
VALUES_PER_PROGRAM = 2048


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales that `weights.quantize` gives."""
    count, width = x.shape
    padded_width = triton.next_power_of_2(width)
    row_tile = max(1, VALUES_PER_PROGRAM // padded_width)
    values = x.new_empty(count, width, dtype=FP8)
    scales = x.new_empty(count, dtype=torch.float32)
    _round_rows[(triton.cdiv(count, row_tile),)](
        x, values, scales, count,
        X_STRIDE=x.stride(0), WIDTH=width, PADDED_WIDTH=padded_width, ROW_TILE=row_tile,
        num_warps=4 if padded_width <= 4096 else 16, launch_pdl=USE_PDL,
    )  # fmt: skip
    return values, scales


@triton.jit(do_not_specialize=["count"])
def _round_rows(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, count: int,
    X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, ROW_TILE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    channel = tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < count)[:, None] & (channel < WIDTH)
    wide = tl.load(x + row[:, None] * X_STRIDE + channel, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1) / LARGEST_FP8, SMALLEST_SCALE)
    rounded = (wide / scale[:, None]).to(tl.float8e4nv)
    tl.store(values + row[:, None] * WIDTH + channel, rounded, inside)
    tl.store(scales + row, scale, row < count)
