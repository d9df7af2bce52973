from typing import NamedTuple

import torch
from torch import Tensor

from demask_shard.kernels import Kernels
from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.packing import group_size
from demask_shard.kernels.weights import MOST_SMALL_ROWS, Weight, WeightFormat
from demask_shard.step.segments import Pass

# A matrix with fewer outputs keeps too few multiprocessors busy, and unpacking would slow them.
FEWEST_PACKED_OUTPUTS = 6144
PACKED_AT_ONCE = 16 << 20  # weights. Packing needs about 20 bytes for each.


class Adapter(NamedTuple):
    """A low-rank addition to a product, which only segments of `Pass.ADAPTED` get."""

    down: Weight  # [rank, inputs]
    up: Weight  # [outputs, rank], with any scale multiplied in


class Matrix:
    """A dense weight, which may have a packed copy.

    Small steps are bound by reading, so they take the copy. Large ones are bound by arithmetic, and
    unpacking would slow them.
    """

    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.packed_copy: Weight | None = None

    def for_rows(self, rows: int) -> Weight:
        if self.packed_copy is not None and rows <= MOST_SMALL_ROWS:
            return self.packed_copy
        return self.weight

    def gains_from_packing(self) -> bool:
        outputs, inputs = self.weight.shape
        can_be_packed = self.weight.format is WeightFormat.PLAIN and group_size(inputs) is not None
        return can_be_packed and outputs >= FEWEST_PACKED_OUTPUTS

    def make_packed_copy(self, kernels: Kernels) -> None:
        """It makes none if packing would move a row too far.

        A step's size may change no bit. So the plain weight takes the copy's values, and the copy
        is kept only if this card's compiler adds the terms of both in the same order.
        """
        plain = self.weight.values
        copy = Weight.empty(self.weight.shape, WeightFormat.PACKED, plain.dtype, plain.device)
        rows_at_once = max(1, PACKED_AT_ONCE // plain.shape[1])
        parts = [slice(first, first + rows_at_once) for first in range(0, len(plain), rows_at_once)]
        for rows in parts:
            copy.select(rows).write(plain[rows])
        if copy.is_badly_packed():
            return
        for rows in parts:
            plain[rows] = copy.select(rows).read(plain.dtype)
        x = plain.new_empty(1, plain.shape[1]).normal_()
        if torch.equal(kernels.linear_float32(x, copy), kernels.linear_float32(x, self.weight)):
            self.packed_copy = copy


class Linear(Matrix):
    def __init__(self, weight: Weight, kernels: Kernels) -> None:
        super().__init__(weight)
        self._kernels = kernels
        self.adapter: Adapter | None = None
        self.bias: Tensor | None = None

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        linear = self._kernels.linear
        product = linear(x, self.for_rows(len(x)))
        if self.bias is not None:
            product += self.bias
        if self.adapter is None:
            return product
        addition = linear(linear(x, self.adapter.down), self.adapter.up)
        return (product + addition).where((batch.kinds == Pass.ADAPTED)[:, None], product)
