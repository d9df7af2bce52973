"""Operations on each token's hidden vector alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.step.segments import NO_BLEND


def blend_inputs(
    embedded: Tensor, mask_embedding: Tensor, kept: Tensor | None, batch: TokenBatch
) -> Tensor:
    """Applies the step's `blend` and `smoothing` to [T, D] embeddings. `kept` is [slots, D]."""
    token = embedded.float()
    mask = mask_embedding.float()
    share = batch.inputs.blend[:, None]

    # A blend is scaled so that its length is the same blend of the two lengths.
    blend = share * token + (1 - share) * mask
    length = share * token.norm(dim=-1, keepdim=True) + (1 - share) * mask.norm()
    blend = blend * length / (blend.norm(dim=-1, keepdim=True) + 1e-6)
    blended = torch.where(share == NO_BLEND, token, blend)

    if kept is not None:
        smoothing = batch.inputs.smoothing
        smoothed = smoothing > 0
        blended[smoothed] += smoothing[smoothed, None] * kept[batch.slots[smoothed]]
    return blended.to(embedded.dtype)


def add_rms_norm(
    update: Tensor | ExpertOutputs, residual: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    """Adds the [T, D] update to any `residual` in place, and returns the sum normalised."""
    total = sum_experts(update) if isinstance(update, ExpertOutputs) else update
    if residual is not None:
        total = residual.add_(total)
    return rms_norm(total, weight, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


def gate(gate_up: Tensor, activation: str) -> Tensor:
    """Maps [T, 2I] to [T, I]. The activation is "silu", or "gelu" in its tanh form.

    The result overwrites the gate, as these are a dense layer's largest tensors.
    """
    gates, up = gate_up.chunk(2, dim=-1)
    if activation == "gelu":
        return gates.copy_(F.gelu(gates, approximate="tanh")).mul_(up)
    return F.silu(gates, inplace=True).mul_(up)


def sum_experts(outputs: ExpertOutputs) -> Tensor:
    """Each token's weighted sum of its experts' results, [T, D]."""
    weights = outputs.weights[..., None]
    terms = torch.where(weights == 0, 0, weights * outputs.results)
    return terms.sum(1).to(outputs.results.dtype)
