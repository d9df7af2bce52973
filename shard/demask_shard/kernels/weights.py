"""A matrix of weights, and the formats in which it can be held."""

import enum
from typing import NamedTuple, Self

import torch
from torch import Tensor

from demask_shard.kernels.packing import group_size, pack, unpack

FP8 = torch.float8_e4m3fn
# A product of up to this many rows is *small*: it is bound by reading the weights.
MOST_SMALL_ROWS = 32


class WeightFormat(enum.Enum):
    PLAIN = enum.auto()  # the model's dtype
    FP8_ROWS = enum.auto()  # 8 bits, with one float32 scale for each output
    PACKED = enum.auto()  # bfloat16 in 12 bits, with such scales too


class Weight(NamedTuple):
    """A matrix W that maps x to x·Wᵀ. Experts' matrices are stacked along a leading axis."""

    values: Tensor  # [..., outputs, inputs], or if it is packed [..., outputs, inputs * 3 / 4]
    scales: Tensor | None = None  # [..., outputs]: what each row of values is multiplied by

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], format: WeightFormat, dtype: torch.dtype, device: torch.device
    ) -> Self:
        """A shape that cannot be packed stays plain."""
        *rows, inputs = shape
        if format is WeightFormat.FP8_ROWS:
            values = torch.empty(shape, dtype=FP8, device=device)
        elif format is WeightFormat.PACKED and group_size(inputs):
            values = torch.empty(*rows, inputs * 3 // 4, dtype=torch.int16, device=device)
        else:
            return cls(torch.empty(shape, dtype=dtype, device=device))
        return cls(values, torch.empty(rows, dtype=torch.float32, device=device))

    @property
    def format(self) -> WeightFormat:
        if self.scales is None:
            return WeightFormat.PLAIN
        return WeightFormat.FP8_ROWS if self.values.dtype == FP8 else WeightFormat.PACKED

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the matrix that it stands for."""
        *rows, stored = self.values.shape
        return (*rows, stored * 4 // 3 if self.format is WeightFormat.PACKED else stored)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def is_badly_packed(self) -> bool:
        """Whether packing has moved any row by more than its bound."""
        if self.scales is None or self.format is not WeightFormat.PACKED:
            return False
        return bool(self.scales.isnan().any())

    def select(self, index: int | slice) -> "Weight":
        """A view of one expert of a stack, or of some outputs of a matrix."""
        return Weight(self.values[index], None if self.scales is None else self.scales[index])

    def write(self, matrix: Tensor) -> None:
        """Stores a matrix in place, in this weight's format."""
        if self.format is WeightFormat.PLAIN:
            self.values.copy_(matrix)
        elif self.format is WeightFormat.PACKED:
            self.write_scaled(*pack(matrix.to(self.values.device, torch.bfloat16)))
        else:
            self.write_scaled(*quantize(matrix.to(self.values.device)))

    def write_scaled(self, values: Tensor, scales: Tensor) -> None:
        """Stores values that have this weight's format, and their rows' scales, as they are."""
        assert self.scales is not None
        self.values.copy_(values)
        self.scales.copy_(scales)

    def read(self, dtype: torch.dtype) -> Tensor:
        """The matrix that this weight stands for."""
        if self.scales is None:
            return self.values.to(dtype)
        values = unpack(self.values) if self.format is WeightFormat.PACKED else self.values.float()
        return (values * self.scales[..., None]).to(dtype)


def multiplies_in_fp8(x: Tensor, weight: Weight) -> bool:
    """Whether x is rounded to FP8 too. Whoever asks for float32 wants exact products."""
    return weight.format is WeightFormat.FP8_ROWS and x.dtype != torch.float32


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values in which each row spans the format's range, and the rows' scales."""
    matrix = matrix.float()
    scales = matrix.abs().amax(-1) / torch.finfo(FP8).max
    scales = scales.clamp_min(torch.finfo(torch.float32).tiny)
    return (matrix / scales[..., None]).to(FP8), scales
