"""Dense matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.weights import Weight


def linear(x: Tensor, weight: Weight) -> Tensor:
    """Maps [T, inputs] to [T, outputs]."""
    return F.linear(x, weight.read(x.dtype))


def linear_float32(x: Tensor, weight: Weight) -> Tensor:
    """As `linear`, but the result is not rounded to the model's dtype."""
    return F.linear(x.float(), weight.read(torch.float32))


def expected_embeddings(probabilities: Tensor, embedding: Tensor) -> Tensor:
    """The expected embedding of each row: [R, V] times [V, D]."""
    return probabilities @ embedding
