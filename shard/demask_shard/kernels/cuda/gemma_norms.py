"""DiffusionGemma's norms, which stand at both ends of every part of a layer.

One by one they would be a dozen small kernels for each layer, so those that follow one another
share a kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.pointwise import load_update, rms_normalize, terms_of_update
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.gemma_norms import LayerEndWeights


def norm_before_feed_forwards(
    attended: Tensor,
    states: Tensor,
    attended_norm: Tensor,
    input_norms: tuple[Tensor, ...],
    eps: float,
) -> tuple[Tensor, ...]:
    tokens, width = states.shape
    inputs = tuple(states.new_empty(tokens, width) for _ in input_norms)
    _norm_before_feed_forwards[(tokens,)](
        attended, states, attended_norm, input_norms, inputs, eps,
        WIDTH=width, PADDED=triton.next_power_of_2(width), num_warps=8, launch_pdl=USE_PDL,
    )  # fmt: skip
    return inputs


@triton.jit
def _norm_before_feed_forwards(
    attended: tl.tensor, states: tl.tensor, attended_norm: tl.tensor, input_norms: tl.tuple,
    inputs: tl.tuple, eps: float, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, PADDED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    inside = channel < WIDTH
    gain = tl.load(attended_norm + channel, inside, 0.0)
    input_gains = [tl.load(weight + channel, inside, 0.0) for weight in input_norms]
    await_inputs()

    update = _norm(tl.load(attended + at, inside, 0.0), gain, eps, WIDTH)
    state = _add(tl.load(states + at, inside, 0.0), update)
    tl.store(states + at, state, inside)
    unit = rms_normalize(state, eps, WIDTH)
    for index in tl.static_range(len(inputs)):
        tl.store(inputs[index] + at, unit * input_gains[index].to(tl.float32), inside)


def norm_after_feed_forwards(
    dense: Tensor,
    experts: Tensor | ExpertOutputs,
    states: Tensor,
    in_canvas: Tensor,
    weights: LayerEndWeights,
    eps: float,
) -> None:
    tokens, width = states.shape
    results, shares = terms_of_update(experts)
    _norm_after_feed_forwards[(tokens,)](
        dense, results, shares, states, in_canvas, weights, eps,
        WIDTH=width, CHOICES=results.shape[1], PADDED=triton.next_power_of_2(width), num_warps=8,
        launch_pdl=USE_PDL,
    )  # fmt: skip


@triton.jit
def _norm_after_feed_forwards(
    dense: tl.tensor, results: tl.tensor, shares: tl.tensor, states: tl.tensor,
    in_canvas: tl.tensor, weights: LayerEndWeights, eps: float,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, PADDED)
    at = token * WIDTH + channel
    inside = channel < WIDTH
    dense_gain = tl.load(weights.dense_norm + channel, inside, 0.0)
    experts_gain = tl.load(weights.experts_norm + channel, inside, 0.0)
    sum_gain = tl.load(weights.sum_norm + channel, inside, 0.0)
    encoder_scalar = tl.load(weights.encoder_scalar)
    decoder_scalar = tl.load(weights.decoder_scalar)
    await_inputs()

    state = tl.load(states + at, inside, 0.0)
    scalar = tl.where(tl.load(in_canvas + token), decoder_scalar, encoder_scalar)
    dense_part = tl.load(dense + at, inside, 0.0)
    experts_part = load_update(results, shares, token, channel, WIDTH, CHOICES)
    both = _add(
        _norm(dense_part, dense_gain, eps, WIDTH), _norm(experts_part, experts_gain, eps, WIDTH)
    )
    state = _add(state, _norm(both, sum_gain, eps, WIDTH))
    tl.store(states + at, state.to(tl.float32) * scalar.to(tl.float32), inside)


# These two take and return the model's dtype, so values are rounded wherever the model's own code
# rounds them.
@triton.jit
def _norm(x: tl.tensor, gain: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return (rms_normalize(x, eps, WIDTH) * gain.to(tl.float32)).to(x.dtype)


@triton.jit
def _add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) + y.to(tl.float32)).to(x.dtype)
