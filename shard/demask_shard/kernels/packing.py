"""Holds bfloat16 weights in 12 bits each.

A row uses few of bfloat16's exponents. So it is scaled by the power of two that gives its largest
weight the exponent field 15, which leaves bits 14 to 11 of every weight clear. Only weights below
2^-14 of the largest, which are now subnormal, can lose low bits.

A row's inputs are dealt to four *quarters* in turn, in runs of 16. The first three quarters are
stored as 16-bit *words*. Their clear bits hold the fourth quarter, a third in each. So a kernel
unpacks any multiple of 64 inputs without moving a value between threads.

The row is stored in *groups* of inputs. A group has its first quarter's words, then its second's,
and then its third's.
"""

import math

import torch
from torch import Tensor

# A matrix takes the first that divides its inputs. A quarter of 256 fills a cache line.
GROUP_SIZES = (256, 128, 64)
RUN = 16  # as many inputs as one instruction of the tensor cores takes
FLOAT32_ROUNDING = 2.0**-24

OWN_BITS = 0x87FF  # A word's own weight has its sign, 4 bits of exponent and 7 of mantissa here.
SPARE_BITS = 0x7800
# Unpacking multiplies by this, so that the values lie between 2^-7 and 2^15, where any float has
# room for them.
GAIN = 2.0**126
LARGEST_EXPONENT = 14  # of an unpacked value
SMALLEST_EXPONENT = -126  # of a scale, which must be a normal float32


def group_size(inputs: int) -> int | None:
    """It is None if such a matrix cannot be packed."""
    return next((size for size in GROUP_SIZES if inputs % size == 0), None)


def error_bound(inputs: int) -> float:
    """The share of its norm by which a row may move. A float32 sum of its terms errs as much."""
    return math.sqrt(inputs) * FLOAT32_ROUNDING


def pack(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the [..., inputs * 3 / 4] int16 words of a bfloat16 matrix, and its rows' scales.

    A row that would move by more than the bound gets NaN for its scale, so it cannot go unseen.
    """
    matrix = matrix.float()
    _, exponents = matrix.abs().amax(-1).frexp()  # Its mantissas are below 1.
    exponents = (exponents - 1 - LARGEST_EXPONENT).clamp_min(SMALLEST_EXPONENT)
    scales = ((exponents + 127) << 23).view(torch.float32)  # exact powers of two
    exact = matrix / scales[..., None]
    rounded = (exact / GAIN).bfloat16()

    error = (rounded.float() * GAIN - exact).norm(dim=-1)
    allowed_error = error_bound(matrix.shape[-1]) * exact.norm(dim=-1)
    scales = scales.where(error <= allowed_error, math.nan)
    return _fold(rounded.view(torch.int16)), scales


def unpack(words: Tensor) -> Tensor:
    """The float32 values that the rows' scales multiply."""
    size = group_size(words.shape[-1] // 3 * 4)
    assert size
    first, second, third = torch.unbind(words.unflatten(-1, (-1, 3, size // 4)), dim=-2)
    fourth = (first & SPARE_BITS) >> 4 | (second & SPARE_BITS) >> 8
    fourth |= (third & 0x4000) << 1 | (third & 0x3800) >> 11
    runs = [
        quarter.flatten(-2).unflatten(-1, (-1, RUN)) for quarter in (first, second, third, fourth)
    ]
    bits = torch.stack(runs, dim=-2) & ~SPARE_BITS
    return bits.flatten(-3).view(torch.bfloat16).float() * GAIN


def _fold(bits: Tensor) -> Tensor:
    """The words take the fourth quarter's bits 10 to 7, 6 to 3, and its sign with 2 to 0."""
    size = group_size(bits.shape[-1])
    assert size
    runs = bits.unflatten(-1, (-1, size // (4 * RUN), 4, RUN))
    # Each quarter is [..., groups, size / 4].
    first, second, third, fourth = (each.flatten(-2) for each in torch.unbind(runs, dim=-2))
    words = [
        first | (fourth << 4) & SPARE_BITS,
        second | (fourth << 8) & SPARE_BITS,
        third | (fourth >> 1) & 0x4000 | (fourth << 11) & 0x3800,
    ]
    return torch.stack(words, dim=-2).flatten(-3)
