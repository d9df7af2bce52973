import torch
from torch import Tensor

from demask_shard.models.specs import RotarySpec


def rotary_table(spec: RotarySpec) -> Tensor:
    """[positions, 2, pairs] cosines and sines.

    They are rounded in float32 as the models' own code rounds them.
    """
    exponents = torch.arange(0, spec.channels, 2).float() / spec.channels
    frequencies = 1.0 / spec.theta**exponents
    angles = torch.outer(torch.arange(spec.max_positions).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
