"""One rank's part in moving KV pages from a prefill shard to a decoding shard.

The decoding shard reads them straight out of the other's cache, rank from rank.
"""

import enum
import logging
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from demask.v1.group_pb2 import Pull, TransferOrder
from demask.v1.shard_pb2 import RemoteMemory
from demask_shard.models.layers.backend import Backend
from demask_shard.running.ranges import Pages, paired_ranges
from demask_shard.step.pages import PAGE_SIZE

if TYPE_CHECKING:
    from demask_shard.running.nixl_agent import Agent

log = logging.getLogger(__name__)

SEAL_BYTES = 32
MOST_LOANS = 4096  # at once, as a lender or as a borrower


class State(enum.IntEnum):
    """A pull's state is the highest among its ranks."""

    DONE = 0
    RUNNING = 1
    FAILED = 2


class Transfers:
    """NIXL starts when it is first needed. All ranks must `obey` each order together."""

    def __init__(self, kv: list[Tensor], backend: Backend) -> None:
        # Rank 0 lends from these rows, or on a decoding shard reads another's seals into them.
        self.seals = torch.zeros(MOST_LOANS, SEAL_BYTES, dtype=torch.uint8, device="cpu")
        self.sources: list[RemoteMemory] = []  # each rank's pages, after the order `share`
        self.states: dict[int, State] = {}  # of all ranks, by the pull's number, after `check`
        self._kv = kv
        self._backend = backend
        self._own_states: dict[int, State] = {}
        self._agent: Agent | None = None

    def obey(self, order: TransferOrder) -> None:
        match order.WhichOneof("kind"):
            case "share":
                self._share()
            case "pull":
                self._own_states[order.pull.number] = self._start(order.pull)
            case "check":
                self._check()
            case "abort":
                self.close()
                self._backend.group.barrier(self._backend.device)

    def close(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent = None
        self._own_states.clear()
        self.sources = []

    def seal_at(self, row: int) -> RemoteMemory:
        assert self._agent
        return RemoteMemory(agent=self._agent.metadata, addresses=[self.seals[row].data_ptr()])

    def read_seal(self, number: int, seal: RemoteMemory, row: int) -> State:
        """Begins to copy a lender's seal into that row. Only rank 0 takes part."""
        own = RemoteMemory(addresses=[self.seals[row].data_ptr()])
        return self._read(number, Pages(seal, [0]), Pages(own, [0]), [SEAL_BYTES])

    def state_of_read(self, number: int) -> State:
        assert self._agent
        try:
            return State.DONE if self._agent.has_read(number) else State.RUNNING
        except Exception as error:
            log.warning("pulling pages has failed: %r", str(error))
            return State.FAILED

    def _open(self, serves: bool) -> "Agent":
        if self._agent is None:
            from demask_shard.running.nixl_agent import Agent

            self._agent = Agent(self._kv, self.seals, serves)
        return self._agent

    def _own_pages(self) -> RemoteMemory:
        device = self._backend.device
        addresses = [half.data_ptr() for layer in self._kv for half in layer]
        return RemoteMemory(
            addresses=addresses, gpu=device.index if device.type == "cuda" else None
        )

    def _share(self) -> None:
        """The descriptions travel as tensors, since nothing between ranks is pickled."""
        own = self._own_pages()
        own.agent = self._open(serves=True).metadata
        group, device = self._backend.group, self._backend.device
        data = torch.tensor(list(own.SerializeToString()), dtype=torch.uint8, device=device)
        [lengths] = group.all_gather(torch.tensor([len(data)], device=device)).tolist()
        rows = group.all_gather(F.pad(data, (0, max(lengths) - len(data)))).T.tolist()
        self.sources = [
            RemoteMemory.FromString(bytes(row[:length]))
            for row, length in zip(rows, lengths, strict=True)
        ]

    def _start(self, pull: Pull) -> State:
        split = self._backend.split
        if pull.group != split.attention_group:
            return State.DONE
        if len(pull.loan.ranks) != split.attention_ranks:
            return State.FAILED
        peer = pull.loan.ranks[split.rank % split.attention_ranks]
        page_bytes = [half[:PAGE_SIZE].nbytes for layer in self._kv for half in layer]
        theirs, ours = Pages(peer, pull.loan.pages), Pages(self._own_pages(), pull.pages)
        return self._read(pull.number, theirs, ours, page_bytes)

    def _read(self, number: int, theirs: Pages, ours: Pages, page_bytes: list[int]) -> State:
        try:
            their_ranges, our_ranges = paired_ranges(theirs, ours, page_bytes)
            self._open(serves=False).start_read(number, theirs.memory, their_ranges, our_ranges)
        except Exception as error:
            log.warning("pulling pages has failed: %r", str(error))
            return State.FAILED
        return State.RUNNING

    def _check(self) -> None:
        own = self._own_states
        for number in own:
            if own[number] is State.RUNNING:
                own[number] = self.state_of_read(number)
        states = torch.tensor(list(own.values()), dtype=torch.int32, device=self._backend.device)
        highest = self._backend.group.all_gather(states).amax(1).tolist()
        self.states = dict(zip(own, map(State, highest), strict=True))
        self._own_states = {
            number: state for number, state in own.items() if self.states[number] is State.RUNNING
        }
