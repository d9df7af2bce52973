"""Changes to stored [R, V] logits. Their other tensors have one value for each row."""

import torch
from torch import Tensor

from demask_shard.kernels.tempering import Tempering
from demask_shard.step.controls import RULED_OUT


def cap_logits(logits: Tensor, cap: float) -> None:
    """Bends the logits, in place, so that they stay between -cap and cap."""
    logits.div_(cap).tanh_().mul_(cap)


def tempered(logits: Tensor, tempering: Tempering | None) -> Tensor:
    if tempering is None:
        return logits
    shifted = logits - tempering.peaks[:, None]
    return shifted.div_(tempering.temperatures[:, None]).clamp_(min=RULED_OUT)


def probabilities(
    logits: Tensor, tempering: Tempering | None, log_norms: Tensor, dtype: torch.dtype
) -> Tensor:
    """The [R] normalisers are those of the tempered logits."""
    return (tempered(logits, tempering) - log_norms[:, None]).exp_().to(dtype)
