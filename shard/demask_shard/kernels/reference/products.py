"""Dense matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.reference.pointwise import gate
from demask_shard.kernels.weights import Weight, multiplies_in_fp8, quantize


def linear(x: Tensor, weight: Weight) -> Tensor:
    """Maps [T, inputs] to [T, outputs]."""
    if multiplies_in_fp8(x, weight):
        return linear_float32(x, weight).to(x.dtype)
    return F.linear(x, weight.read(x.dtype))


def linear_float32(x: Tensor, weight: Weight) -> Tensor:
    """As `linear`, but the result is not rounded to the model's dtype."""
    if multiplies_in_fp8(x, weight):
        x = Weight(*quantize(x)).read(torch.float32)
    return F.linear(x.float(), weight.read(torch.float32))


def gated_linear(x: Tensor, weight: Weight, activation: str) -> Tensor:
    """The first half of a gated feed-forward. The weight has the gate's rows, and then up's."""
    return gate(linear(x, weight), activation)


def expected_embeddings(probabilities: Tensor, embedding: Tensor) -> Tensor:
    """The expected embedding of each row: [R, V] times [V, D]."""
    return probabilities @ embedding
