from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from demask_shard.kernels import Kernels
from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.weights import Weight
from demask_shard.step.segments import Pass


class Adapter(NamedTuple):
    """A low-rank addition to a product, which only segments of `Pass.ADAPTED` get."""

    down: Weight  # [rank, inputs]
    up: Weight  # [outputs, rank], with any scale multiplied in


@dataclass
class Linear:
    weight: Weight
    kernels: Kernels
    adapter: Adapter | None = None
    bias: Tensor | None = None

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        linear = self.kernels.linear
        product = linear(x, self.weight)
        if self.bias is not None:
            product += self.bias
        if self.adapter is None:
            return product
        addition = linear(linear(x, self.adapter.down), self.adapter.up)
        return (product + addition).where((batch.kinds == Pass.ADAPTED)[:, None], product)
