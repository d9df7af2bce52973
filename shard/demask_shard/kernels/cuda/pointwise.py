"""Operations on each token's hidden vector alone."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.experts import ExpertOutputs

SQRT_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))


def blend_inputs(
    embedded: Tensor, mask_embedding: Tensor, kept: Tensor | None, batch: TokenBatch
) -> Tensor:
    tokens, width = embedded.shape
    inputs = torch.empty_like(embedded)
    _blend_inputs[(tokens,)](
        embedded, mask_embedding, kept, batch.inputs.blend, batch.inputs.smoothing, batch.slots,
        inputs,
        WIDTH=width, PADDED=triton.next_power_of_2(width),
    )  # fmt: skip
    return inputs


@triton.jit
def _blend_inputs(
    embedded: tl.tensor, mask_embedding: tl.tensor, kept: tl.tensor, shares: tl.tensor,
    smoothing: tl.tensor, slots: tl.tensor, inputs: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, PADDED)
    inside = channel < WIDTH
    x = tl.load(embedded + token * WIDTH + channel, inside, 0.0).to(tl.float32)
    share = tl.load(shares + token)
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


def add_rms_norm(
    update: Tensor | ExpertOutputs, residual: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    results, shares = terms_of_update(update)
    tokens, _, width = results.shape
    normed = results.new_empty(tokens, width)
    _add_rms_norm[(tokens,)](
        results, shares, residual, weight, normed, eps,
        WIDTH=width, CHOICES=results.shape[1], PADDED=triton.next_power_of_2(width), num_warps=8,
        launch_pdl=USE_PDL,
    )  # fmt: skip
    return normed


@triton.jit
def _add_rms_norm(
    results: tl.tensor, shares: tl.tensor, residual: tl.tensor, weight: tl.tensor,
    normed: tl.tensor, eps: float,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, PADDED)
    at = token * WIDTH + channel
    inside = channel < WIDTH
    gain = tl.load(weight + channel, inside).to(tl.float32)
    await_inputs()
    total = load_update(results, shares, token, channel, WIDTH, CHOICES)
    if residual is not None:
        earlier = tl.load(residual + at, inside, 0.0)
        total = (earlier.to(tl.float32) + total.to(tl.float32)).to(earlier.dtype)
        tl.store(residual + at, total, inside)
    tl.store(normed + at, rms_normalize(total, eps, WIDTH) * gain, inside)


def terms_of_update(update: Tensor | ExpertOutputs) -> tuple[Tensor, Tensor | None]:
    """The [T, C, D] terms of an update, and their [T, C] shares if it is a sum over experts."""
    if isinstance(update, ExpertOutputs):
        return update.results, update.weights
    return update[:, None], None


@triton.jit
def load_update(
    results: tl.tensor, shares: tl.tensor, token: tl.tensor, channel: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A token's update in the model's dtype, from what `terms_of_update` returned."""
    if shares is None:
        return tl.load(results + token * WIDTH + channel, channel < WIDTH, 0.0)
    else:
        total = tl.zeros(channel.shape, tl.float32)
        for choice in tl.static_range(CHOICES):
            pair = token * CHOICES + choice
            share = tl.load(shares + pair)
            result = tl.load(results + pair * WIDTH + channel, channel < WIDTH, 0.0)
            total += tl.where(share == 0, 0.0, share * result.to(tl.float32))
        return total.to(results.dtype.element_ty)


@triton.jit
def rms_normalize(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Divides x by its root mean square.

    The result is float32, but has been rounded to x's dtype, as in the models' own code.
    """
    wide = x.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)).to(x.dtype).to(tl.float32)


def sum_experts(outputs: ExpertOutputs) -> Tensor:
    tokens, count, width = outputs.results.shape
    total = outputs.results.new_empty(tokens, width)
    _sum_experts[(tokens, triton.cdiv(width, 1024))](
        outputs.results,
        outputs.weights,
        total,
        WIDTH=width,
        CHOICES=count,
        CHUNK=1024,
        launch_pdl=USE_PDL,
    )
    return total


@triton.jit
def _sum_experts(
    results: tl.tensor, shares: tl.tensor, output: tl.tensor,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = load_update(results, shares, token, channel, WIDTH, CHOICES)
    tl.store(output + token * WIDTH + channel, total, channel < WIDTH)


def gate(gate_up: Tensor, activation: str) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    _gate[(tokens, triton.cdiv(width, 1024))](
        gate_up, WIDTH=width, CHUNK=1024, GELU=activation == "gelu", launch_pdl=USE_PDL
    )
    return gate_up[:, :width]


@triton.jit
def _gate(gate_up: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr, GELU: tl.constexpr) -> None:
    await_inputs()
    channel = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    at = gate_up + tl.program_id(0).to(tl.int64) * 2 * WIDTH + channel
    inside = channel < WIDTH
    gates = tl.load(at, inside).to(tl.float32)
    up = tl.load(at + WIDTH, inside).to(tl.float32)
    tl.store(at, activate(gates, GELU) * up, inside)


@triton.jit
def activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU's tanh form, in which (1 + tanh(y)) / 2 is written as sigmoid(2y)."""
    if GELU:
        # The fused product is spelled out, or each kernel's compiler could fuse another one.
        return x * tl.sigmoid(x * tl.fma(x * x, 0.044715, 1.0) * (2 * SQRT_2_OVER_PI))
    else:  # Triton compiles what follows a return too, unless it is in a branch of its own.
        return x * tl.sigmoid(x)
