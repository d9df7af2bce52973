"""This rank's end of NIXL, which moves the bytes. It needs the `nixl` extra."""

import logging
import uuid
import weakref
from typing import Any

import numpy as np
from nixl import nixl_agent, nixl_agent_config
from torch import Tensor

from demask.v1.shard_pb2 import RemoteMemory
from demask_shard.running.ranges import Ranges

# Importing NIXL makes it log to standard output, where a server writes only its address.
_nixl_log = logging.getLogger("nixl")
_nixl_log.handlers.clear()
_nixl_log.propagate = True
_nixl_log.setLevel(logging.WARNING)


class Agent:
    """Its methods raise whatever NIXL does, whose errors have no common class."""

    def __init__(self, pages: list[Tensor], seals: Tensor, serves: bool) -> None:
        """One that `serves` has a thread that answers other agents, and keeps a core busy.

        Any other moves bytes only while it is asked how a read stands.
        """
        config = nixl_agent_config(enable_prog_thread=serves)
        self._nixl = nixl_agent(f"demask-{uuid.uuid4().hex}", config)
        self._nixl.register_memory(pages)
        self._nixl.register_memory([seals])
        self._reads: dict[int, Any] = {}
        self._peers: dict[bytes, str] = {}  # their names, by their metadata
        self.metadata: bytes = self._nixl.get_agent_metadata()

    def start_read(self, number: int, peer: RemoteMemory, theirs: Ranges, ours: Ranges) -> None:
        if peer.agent not in self._peers:
            self._peers[peer.agent] = self._nixl.add_remote_agent(peer.agent)
        self._reads[number] = self._nixl.initialize_xfer(
            "READ", self._describe(ours), self._describe(theirs), self._peers[peer.agent]
        )
        self._nixl.transfer(self._reads[number])

    def has_read(self, number: int) -> bool:
        """Once it has said yes, it has forgotten the read."""
        state = self._nixl.check_xfer_state(self._reads[number])
        if state == "ERR":
            raise ConnectionError("NIXL reports that the transfer failed")
        if state == "DONE":
            self._reads.pop(number).release()
        return bool(state == "DONE")

    def close(self) -> None:
        """Afterwards nothing reads or writes its memory.

        A read that is only released goes on writing when its peer wakes up. So NIXL's own agent
        must be destroyed, which happens when the last reference to it goes.
        """
        while self._reads:
            self._reads.popitem()[1].release()
        native = weakref.ref(self._nixl.agent)
        del self._nixl.agent
        assert native() is None, "a NIXL agent has outlived its closing, and could corrupt pages"

    def _describe(self, ranges: Ranges) -> Any:
        gpus = np.full_like(ranges.addresses, ranges.gpu or 0)
        rows = np.stack([ranges.addresses, ranges.sizes, gpus], axis=1)
        return self._nixl.get_xfer_descs(rows, "DRAM" if ranges.gpu is None else "VRAM")
