"""How a model is split over the ranks of a shard, and how their partial results are joined."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.config import ModelConfig

all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13


@dataclass(frozen=True)
class Split:
    """One rank's share. Heads, dense widths and the vocabulary are split over all ranks.

    The ranks form `expert_groups` runs. Each run holds its own experts, and splits their width among its ranks.
    """

    rank: int = 0
    ranks: int = 1
    expert_groups: int = 1

    def check(self, config: ModelConfig) -> None:
        ranks, groups, moe = self.ranks, self.expert_groups, config.moe
        if groups > 1 and not moe:
            raise StartupError(f"--ep {groups} needs a model with experts")
        if ranks % groups:
            raise StartupError(f"--ep {groups} must divide --tp {ranks}")
        if config.num_kv_heads % ranks and ranks % config.num_kv_heads:
            raise StartupError(
                f"--tp {ranks} must divide or be a multiple of the {config.num_kv_heads} key/value heads"
            )
        divisions = [
            (f"--tp {ranks}", ranks, "number of heads", config.num_heads),
            (f"--tp {ranks}", ranks, "vocabulary size", config.vocab_size),
            (f"--tp {ranks}", ranks, "feed-forward width", config.ffn_size if not moe or moe.first_layer else 0),
            (f"--ep {groups}", groups, "number of experts", moe.num_experts if moe else 0),
            (f"--tp {ranks} over --ep {groups}", ranks // groups, "experts' width", moe.expert_size if moe else 0),
        ]
        for flags, parts, what, size in divisions:
            if size % parts:
                raise StartupError(f"{flags} must divide the {what}, {size}")

    def part(self, size: int) -> slice:
        return _nth_part(size, self.rank, self.ranks)

    def kv_part(self, config: ModelConfig) -> slice:
        """The rows of the key and value projections. Ranks that outnumber the heads hold copies."""
        parts = min(self.ranks, config.num_kv_heads)
        return _nth_part(config.num_kv_heads * config.head_dim, self.rank * parts // self.ranks, parts)

    def experts(self, count: int) -> range:
        return range(count)[_nth_part(count, self.rank // self._group_size, self.expert_groups)]

    def expert_part(self, width: int) -> slice:
        return _nth_part(width, self.rank % self._group_size, self._group_size)

    @property
    def holds_shared_experts(self) -> bool:
        """Only the last group does, so that they count once."""
        return self.rank >= self.ranks - self._group_size

    @property
    def _group_size(self) -> int:
        return self.ranks // self.expert_groups

    def connect(self, rendezvous: str, device: torch.device) -> None:
        """Meets the other ranks, through a file that they all name."""
        if self.ranks > 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, f"file://{rendezvous}", rank=self.rank, world_size=self.ranks)

    def sum(self, partial: Tensor) -> Tensor:
        """Adds a tensor up over all ranks, in place."""
        if self.ranks > 1:
            dist.all_reduce(partial)
        return partial

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's [n, ...] tensor, as [n, ranks, ...]."""
        if self.ranks == 1:
            return own[:, None]
        everyones = own.new_empty(self.ranks, *own.shape)
        all_gather(everyones.flatten(0, 1), own)
        return everyones.transpose(0, 1).contiguous()


def _nth_part(size: int, index: int, parts: int) -> slice:
    return slice(index * size // parts, (index + 1) * size // parts)
