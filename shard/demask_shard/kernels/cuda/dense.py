"""Operations on each token's hidden vector alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch


def blend_inputs(embedded: Tensor, mask_embedding: Tensor, kept: Tensor | None, batch: TokenBatch) -> Tensor:
    tokens, width = embedded.shape
    inputs = torch.empty_like(embedded)
    _blend_inputs[(tokens,)](
        embedded, mask_embedding, kept, batch.mix, batch.smoothing, batch.slots, inputs,
        WIDTH=width, PADDED=triton.next_power_of_2(width),
    )  # fmt: skip
    return inputs


@triton.jit
def _blend_inputs(
    embedded: tl.tensor, mask_embedding: tl.tensor, kept: tl.tensor, mix: tl.tensor, smoothing: tl.tensor,
    slots: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, PADDED)
    inside = channel < WIDTH
    x = tl.load(embedded + token * WIDTH + channel, inside, 0.0).to(tl.float32)
    share = tl.load(mix + token)
    if share >= 0:
        mask = tl.load(mask_embedding + channel, inside, 0.0).to(tl.float32)
        blend = share * x + (1 - share) * mask
        length = share * tl.sqrt(tl.sum(x * x)) + (1 - share) * tl.sqrt(tl.sum(mask * mask))
        x = blend * length / (tl.sqrt(tl.sum(blend * blend)) + 1e-6)
    if kept is not None:
        weight = tl.load(smoothing + token)
        if weight > 0:
            slot = tl.load(slots + token).to(tl.int64)
            x += weight * tl.load(kept + slot * WIDTH + channel, inside, 0.0).to(tl.float32)
    tl.store(inputs + token * WIDTH + channel, x, inside)


def add_rms_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    normed = torch.empty_like(residual)
    _add_rms_norm[(tokens,)](
        update, residual, weight, normed, eps, WIDTH=width, PADDED=triton.next_power_of_2(width), num_warps=8
    )
    return normed


@triton.jit
def _add_rms_norm(
    update: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, eps: float,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, PADDED)
    inside = channel < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    dtype = residual.dtype.element_ty
    total = tl.load(residual + at, inside, 0.0).to(tl.float32) + tl.load(update + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    x = total.to(dtype).to(tl.float32)
    unit = (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)).to(dtype).to(tl.float32)
    tl.store(normed + at, unit * tl.load(weight + channel, inside).to(tl.float32), inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    _gated_silu[(tokens, triton.cdiv(width, 1024))](gate_up, output, WIDTH=width, CHUNK=1024)
    return output


@triton.jit
def _gated_silu(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = channel < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + channel, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + channel, inside).to(tl.float32)
    tl.store(output + token * WIDTH + channel, gate * tl.sigmoid(gate) * up, inside)


def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    # Tensor cores multiply 16-bit operands exactly and add in float32, so upcasting first would gain nothing.
    return torch.mm(x, weight.T) if x.dtype == torch.float32 else torch.mm(x, weight.T, out_dtype=torch.float32)
