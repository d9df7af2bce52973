"""A matrix of weights, and the formats in which it can be held."""

import enum
from typing import NamedTuple, Self

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


class WeightFormat(enum.Enum):
    PLAIN = enum.auto()  # the model's dtype
    FP8_ROWS = enum.auto()  # 8 bits, with one float32 scale for each output


class Weight(NamedTuple):
    """A matrix W that maps x to x·Wᵀ. Experts' matrices are stacked along a leading axis."""

    values: Tensor  # [..., outputs, inputs]
    scales: Tensor | None = None  # [..., outputs]: what each row of FP8 values is multiplied by

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], format: WeightFormat, dtype: torch.dtype, device: torch.device
    ) -> Self:
        if format is WeightFormat.PLAIN:
            return cls(torch.empty(shape, dtype=dtype, device=device))
        values = torch.empty(shape, dtype=FP8, device=device)
        return cls(values, torch.empty(shape[:-1], dtype=torch.float32, device=device))

    def select(self, index: int | slice) -> "Weight":
        """A view of one expert of a stack, or of some outputs of a matrix."""
        return Weight(self.values[index], None if self.scales is None else self.scales[index])

    def write(self, matrix: Tensor) -> None:
        """Stores a matrix in place, in this weight's format."""
        if self.scales is None:
            self.values.copy_(matrix)
            return
        self.write_fp8(*quantize(matrix.to(self.values.device)))

    def write_fp8(self, values: Tensor, scales: Tensor) -> None:
        """Stores FP8 values and their rows' scales as they are."""
        assert self.scales is not None
        self.values.copy_(values)
        self.scales.copy_(scales)

    def read(self, dtype: torch.dtype) -> Tensor:
        """The matrix that this weight stands for."""
        if self.scales is None:
            return self.values.to(dtype)
        return (self.values.float() * self.scales[..., None]).to(dtype)


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values in which each row spans the format's range, and the rows' scales."""
    matrix = matrix.float()
    scales = matrix.abs().amax(-1) / torch.finfo(FP8).max
    scales = scales.clamp_min(torch.finfo(torch.float32).tiny)
    return (matrix / scales[..., None]).to(FP8), scales
