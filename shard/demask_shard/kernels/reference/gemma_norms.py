"""DiffusionGemma's norms, which stand at both ends of every part of a layer."""

import torch
from torch import Tensor

from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.gemma_norms import LayerEndWeights
from demask_shard.kernels.reference.pointwise import add_rms_norm, rms_norm


def norm_before_feed_forwards(
    attended: Tensor,
    states: Tensor,
    attended_norm: Tensor,
    input_norms: tuple[Tensor, ...],
    eps: float,
) -> tuple[Tensor, ...]:
    """Normalises attention's [T, D] output, and adds it to `states` in place.

    Returns the new states, normalised once with each weight in `input_norms`.
    """
    states += rms_norm(attended, attended_norm, eps)
    return tuple(rms_norm(states, weight, eps) for weight in input_norms)


def norm_after_feed_forwards(
    dense: Tensor,
    experts: Tensor | ExpertOutputs,
    states: Tensor,
    in_canvas: Tensor,
    weights: LayerEndWeights,
    eps: float,
) -> None:
    """Adds both feed-forwards' outputs to `states` in place, and applies the layer's scalar.

    `in_canvas` is [T, 1], and says which tokens take the decoder's scalar.
    """
    dense = rms_norm(dense, weights.dense_norm, eps)
    experts = add_rms_norm(experts, None, weights.experts_norm, eps)
    states += rms_norm(dense + experts, weights.sum_norm, eps)
    states *= torch.where(in_canvas, weights.decoder_scalar, weights.encoder_scalar)
