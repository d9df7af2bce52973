"""Temperatures that are applied as logits are read, which saves a pass over all of them."""

from typing import NamedTuple

from torch import Tensor


class Tempering(NamedTuple):
    """A row's logits become (logit - peak) / temperature, but no less than RULED_OUT.

    Both are contiguous and [R].
    """

    peaks: Tensor  # Subtracting them keeps the logits finite at any temperature.
    temperatures: Tensor
