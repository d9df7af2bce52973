"""The collectives by which the ranks of a shard join their partial results."""

import logging
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from demask_common.errors import StartupError

log = logging.getLogger(__name__)

# torch 2.13 renamed this function.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

ADVICE = {
    "nccl": "Check the size of /dev/shm and any NCCL_ variables; NCCL_DEBUG=INFO tells more",
    "gloo": "Check that GLOO_SOCKET_IFNAME, if set, names an interface that is up",
}


@dataclass(frozen=True)
class Group:
    """Ranks that compute together. With a single rank, every collective does nothing."""

    rank: int = 0
    size: int = 1

    def connect(self, rendezvous: str, device: torch.device) -> None:
        """Meets the other ranks, through a file that they all name, and tries each collective.

        NCCL opens its connections only when a collective first needs them.
        """
        if self.size == 1:
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        log.info("connecting %d ranks over %s", self.size, backend)
        try:
            dist.init_process_group(
                backend, f"file://{rendezvous}", rank=self.rank, world_size=self.size
            )
            self.all_reduce(torch.ones(1, device=device))
            self.barrier(device)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise StartupError(
                f"the {self.size} ranks of --tp cannot connect over {backend}: {cause}. "
                f"{ADVICE[backend]}"
            ) from None

    def barrier(self, device: torch.device) -> None:
        """Returns once every rank has called it."""
        if self.size > 1:
            # Fetching the result makes the host wait for the device.
            self.all_gather(torch.tensor([self.rank], device=device)).tolist()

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


ALONE = Group()
