"""A prefill shard lends a prompt's pages, and a decoding shard pulls them into its prefix cache.

A loan can end while its pages are being read, and then they may hold anything. So the borrower
reads the loan's *seal* after the pages, and keeps them only if the seal is still the right one.
"""

import hashlib
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from demask.v1.group_pb2 import Pull, TransferOrder
from demask.v1.shard_pb2 import Loan
from demask_shard.running.transfers import MOST_LOANS, State, Transfers
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.page_pool import PagePool
from demask_shard.scheduling.prefixes import PageKey

log = logging.getLogger(__name__)

NONCE_BYTES = 16


class Ranks(NamedTuple):
    """Rank 0's transfers, and its way to the other ranks'."""

    transfers: Transfers
    broadcast: Callable[[TransferOrder], None]

    def order(self, order: TransferOrder) -> None:
        self.broadcast(order)
        self.transfers.obey(order)


def seal_of(keys: list[PageKey], fingerprint: str, nonce: bytes) -> torch.Tensor:
    """The last page's key is a digest of all the tokens, their visibility and the salt."""
    digest = hashlib.sha256(repr((keys[-1:], fingerprint, nonce)).encode()).digest()
    return torch.tensor(list(digest), dtype=torch.uint8, device="cpu")


class Lent(NamedTuple):
    pool: PagePool
    pages: list[int]
    row: int  # of its seal


class Lender:
    def __init__(self, groups: int) -> None:
        self._groups = groups
        self._lent: dict[int, Lent] = {}  # by the request's key
        self._free_rows = list(range(MOST_LOANS))

    def __len__(self) -> int:
        return len(self._lent)

    def lend(self, job: Job, pool: PagePool, ranks: Ranks) -> Loan | None:
        """Holds the pages of a job that has read its prompt. It is None if there is no room."""
        if not self._free_rows:
            return None
        if not ranks.transfers.sources:  # The cache is new after a sleep.
            ranks.order(TransferOrder(share=True))
        keys = job.prefix_keys()
        pages = job.pages[: len(keys)]
        pool.add_holder(pages)
        row, nonce = self._free_rows.pop(), secrets.token_bytes(NONCE_BYTES)
        self._lent[job.request.key] = Lent(pool, pages, row)
        ranks.transfers.seals[row] = seal_of(keys, job.request.fingerprint, nonce)

        group_size = len(ranks.transfers.sources) // self._groups
        return Loan(
            ranks=ranks.transfers.sources[job.group * group_size :][:group_size],
            pages=[page % pool.total for page in pages],
            seal=ranks.transfers.seal_at(row),
            nonce=nonce,
        )

    def end(self, key: int, transfers: Transfers) -> None:
        if lent := self._lent.pop(key, None):
            transfers.seals[lent.row] = 0
            self._free_rows.append(lent.row)
            lent.pool.release(lent.pages)


@dataclass
class Borrowed:
    """It holds its pages itself, since they are written even if the job ends or is preempted."""

    job: Job
    loan: Loan
    pool: PagePool
    pages: list[int]  # where the pulled pages go
    keys: list[PageKey]  # of all the loan's pages, of which the last ones are pulled
    row: int  # for the seal
    give_up_at: float
    awaits_seal: bool = False


class Borrower:
    """Whatever goes wrong, the job goes on, and computes the pages itself."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pulls: dict[int, Borrowed] = {}  # by their numbers
        self._numbers = itertools.count()
        self._free_rows = list(range(MOST_LOANS))

    def __len__(self) -> int:
        return len(self._pulls)

    def start(self, job: Job, pool: PagePool, ranks: Ranks) -> None:
        """Begins to pull the pages of the job's loan that the job lacks, unless it has begun."""
        loan = job.loan
        if loan is None or any(each.job is job for each in self._pulls.values()):
            return
        keys = job.prefix_keys()[: len(loan.pages)]
        lacking = slice(job.cached_pages, len(keys))
        if not (keys[lacking] and self._free_rows):
            job.loan = None
            return

        pages = job.pages[lacking]
        pool.add_holder(pages)
        number, give_up_at = next(self._numbers), time.monotonic() + self._timeout
        self._pulls[number] = Borrowed(
            job, loan, pool, pages, keys, self._free_rows.pop(), give_up_at
        )
        pull = Pull(
            number=number,
            group=job.group,
            loan=Loan(ranks=loan.ranks, pages=loan.pages[lacking]),
            pages=[page % pool.total for page in pages],
        )
        ranks.order(TransferOrder(pull=pull))

    def advance(self, ranks: Ranks) -> None:
        """Publishes the pages that have arrived. It must run between steps."""
        if not all(each.awaits_seal for each in self._pulls.values()):
            ranks.order(TransferOrder(check=True))
        for number, borrowed in list(self._pulls.items()):
            state = self._move_on(number, borrowed, ranks.transfers)
            if state is State.DONE:
                self._publish(borrowed, ranks.transfers)
                self._end(number)
            elif state is State.FAILED or time.monotonic() > borrowed.give_up_at:
                cause = "failed" if state is State.FAILED else "outlasted --pull-timeout"
                log.warning("a pull has %s, so %d prompt(s) are read here", cause, len(self._pulls))
                self._abort(ranks)
                return

    def _move_on(self, number: int, borrowed: Borrowed, transfers: Transfers) -> State:
        """Begins to read the seal once the pages are here. A pull is done when it has both."""
        if borrowed.awaits_seal:
            return transfers.state_of_read(number)
        if transfers.states[number] is not State.DONE:
            return transfers.states[number]
        borrowed.awaits_seal = True
        return transfers.read_seal(number, borrowed.loan.seal, borrowed.row)

    def _publish(self, borrowed: Borrowed, transfers: Transfers) -> None:
        job, pool, pages = borrowed.job, borrowed.pool, borrowed.pages
        expected = seal_of(borrowed.keys, job.request.fingerprint, borrowed.loan.nonce)
        if not torch.equal(transfers.seals[borrowed.row], expected):
            log.warning(
                "a loan has ended, or is of other tokens or weights, so its prompt is read here"
            )
            return
        for key, page in zip(borrowed.keys[-len(pages) :], pages, strict=True):
            pool.publish(key, page)
        if job.is_running:
            stats = job.progress.stats
            cached_before = stats.cached_tokens
            job.reuse_prefix(pool)
            stats.pulled_tokens += stats.cached_tokens - cached_before

    def _abort(self, ranks: Ranks) -> None:
        """NIXL cannot stop one pull for certain, so all of them end."""
        ranks.order(TransferOrder(abort=True))
        for number in list(self._pulls):
            self._end(number)

    def _end(self, number: int) -> None:
        borrowed = self._pulls.pop(number)
        borrowed.job.loan = None
        borrowed.pool.release(borrowed.pages)
        self._free_rows.append(borrowed.row)
