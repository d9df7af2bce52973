"""Changes to stored [R, V] logits. Their other tensors have one value for each row."""

import torch
from torch import Tensor

from demask_shard.step.controls import RULED_OUT


def cap_logits(logits: Tensor, cap: float) -> None:
    """Bends the logits, in place, so that they stay between -cap and cap."""
    logits.div_(cap).tanh_().mul_(cap)


def temper_logits(logits: Tensor, peaks: Tensor, temperatures: Tensor) -> None:
    """Divides the logits by their temperatures in place, and keeps them finite."""
    logits.sub_(peaks[:, None]).div_(temperatures[:, None]).clamp_(min=RULED_OUT)


def probabilities(logits: Tensor, log_norms: Tensor, dtype: torch.dtype) -> Tensor:
    return (logits - log_norms[:, None]).exp_().to(dtype)
