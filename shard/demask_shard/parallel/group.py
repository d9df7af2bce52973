"""The collectives by which the ranks of a shard join their partial results."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed this function.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Group:
    """Ranks that compute together. With a single rank, every collective does nothing."""

    rank: int = 0
    size: int = 1

    def connect(self, rendezvous: str, device: torch.device) -> None:
        """Meets the other ranks, through a file that they all name."""
        if self.size > 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, f"file://{rendezvous}", rank=self.rank, world_size=self.size
            )

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Adds a tensor up over all ranks, in place.

        With two ranks the order cannot matter, since a + b equals b + a. Among more, NCCL chooses
        the order by the tensor's size.
        """
        if self.size > 1:
            dist.all_reduce(partial)
        return partial

    def all_gather(self, own: Tensor) -> Tensor:
        """Returns every rank's [n, ...] tensor, as [n, ranks, ...]."""
        if self.size == 1:
            return own[:, None]
        gathered = own.new_empty(self.size, *own.shape)
        _all_gather(gathered.flatten(0, 1), own)
        return gathered.transpose(0, 1).contiguous()
