"""The experts' weights, in the model's dtype or in 8 bits, and their results."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


class ExpertMatrices(NamedTuple):
    """One matrix for each held expert."""

    values: Tensor  # [held, outputs, inputs]
    scales: Tensor | None = None  # [held, outputs] float32: what each row of FP8 values is multiplied by


class Choices(NamedTuple):
    """What each token's experts returned. The next norm adds them up as it reads them."""

    results: Tensor  # [T, C, D]; anything at all where the weight is 0
    weights: Tensor  # [T, C] float32


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values in which each row spans the format's range, and the rows' scales."""
    matrix = matrix.float()
    scales = (matrix.abs().amax(-1) / torch.finfo(FP8).max).clamp_min(torch.finfo(torch.float32).tiny)
    return (matrix / scales[..., None]).to(FP8), scales
