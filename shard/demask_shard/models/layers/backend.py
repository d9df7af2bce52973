from dataclasses import dataclass, field

import torch
from torch import Tensor

from demask_shard.kernels import Kernels
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.parallel.group import Group
from demask_shard.parallel.split import Split


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Where and how this rank's layers compute."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    split: Split = field(default_factory=Split)
    group: Group = field(default_factory=Group)
    expert_format: WeightFormat = WeightFormat.PLAIN
    dense_format: WeightFormat = WeightFormat.PLAIN  # of attention and of dense feed-forwards
    packs_weights: bool = False  # whether 16-bit weights are packed where that helps

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def empty_weight(self, *shape: int, format: WeightFormat = WeightFormat.PLAIN) -> Weight:
        return Weight.empty(shape, format, self.dtype, self.device)
