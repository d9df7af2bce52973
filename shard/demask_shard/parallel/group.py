"""The collectives by which the ranks of a shard join their partial results."""

import hashlib
import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.parallel.store import Store

log = logging.getLogger(__name__)

# torch 2.13 renamed this function.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

STORE_TIMEOUT = timedelta(minutes=30)  # as long as torch gives ranks that meet through a file
ADVICE = {
    "nccl": "Check the size of /dev/shm and any NCCL_ variables; NCCL_DEBUG=INFO tells more",
    "gloo": "Check that GLOO_SOCKET_IFNAME, if set, names an interface that is up",
}


@dataclass(frozen=True)
class Group:
    """Ranks that compute together. With a single rank, every collective does nothing."""

    rank: int = 0
    size: int = 1
    nodes: int = 1  # Each host has an equal run of the ranks.

    @property
    def ranks_per_node(self) -> int:
        return self.size // self.nodes

    @property
    def local_rank(self) -> int:
        return self.rank % self.ranks_per_node

    def connect(self, rendezvous: str | Store, device: torch.device) -> None:
        """Meets the other ranks, through a file or a store, and tries each collective.

        NCCL opens its connections only when a collective first needs them.
        """
        if self.size == 1:
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        log.info("connecting %d ranks over %s", self.size, backend)
        try:
            dist.init_process_group(
                backend, rank=self.rank, world_size=self.size, **self._meeting_at(rendezvous)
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

    def _meeting_at(self, rendezvous: str | Store) -> dict[str, Any]:
        if isinstance(rendezvous, str):
            return {"init_method": f"file://{rendezvous}"}
        store = dist.TCPStore(  # type: ignore[attr-defined]
            rendezvous.host,
            rendezvous.port,
            world_size=self.size,
            is_master=self.rank == 0,
            timeout=STORE_TIMEOUT,
            master_listen_fd=rendezvous.listening,
        )
        return {"store": store}

    def require_same(self, text: str, what: str, device: torch.device) -> None:
        """Each host reads files of its own, and ranks that differ would compute nonsense."""
        if self.nodes == 1:
            return
        own = torch.tensor(list(hashlib.sha256(text.encode()).digest()), device=device)
        every = self.all_gather(own)  # [bytes, ranks]
        if differing := (every != every[:, :1]).any(0).nonzero().flatten().tolist():
            raise StartupError(
                f"nodes 0 and {differing[0] // self.ranks_per_node} differ in {what}; "
                "give every node the same checkpoint, and pin a hub model with --revision"
            )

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
