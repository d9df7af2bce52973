"""How the results of a step reach many requests at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from demask_shard.decoding.predictions import Floats, Ids
from demask_shard.decoding.steering import TopLogprobs
from demask_shard.step.controls import Controls
from demask_shard.step.rows import Bitmask, HostRows, Summaries, greedy_rows, join_rows


class Commit(NamedTuple):
    """Tokens that have become final."""

    token_ids: list[int]
    logprobs: Floats
    fixed_at: Ids  # the request's step, counted from 0, that last changed each token
    top_logprobs: Sequence[TopLogprobs] = ()  # on request

    def followed_by(self, given: list[int]) -> "Commit":
        """Adds tokens that the caller gave, for which the other fields say nothing."""
        padding = (0, len(given))
        tops = [*self.top_logprobs, *({} for _ in given)] if self.top_logprobs else []
        logprobs, fixed_at = np.pad(self.logprobs, padding), np.pad(self.fixed_at, padding)
        return Commit(self.token_ids + given, logprobs, fixed_at, tops)


class Cohort(ABC):
    """The requests of one step that decode alike, so that one array operation serves them all.

    It is formed while the GPU runs the step's layers, and settled while the GPU runs the next step.
    Only `advance` keeps the GPU waiting, so it does no more than the next step's inputs need.
    """

    rows: HostRows
    bitmasks: Mapping[int, Bitmask] = MappingProxyType({})  # by the index of the row
    controls: Sequence[Controls] = ()

    @abstractmethod
    def advance(self, summaries: Summaries) -> dict[int, Commit]:
        """Takes the summaries of its rows. Returns what has become final, by the member's index."""

    def settle(self) -> None:  # noqa: B027
        """Finishes whatever `advance` put off."""

    def rehearse(self) -> None:  # noqa: B027
        """Runs the pure part of `advance` on made-up summaries, to warm the CPU's caches."""


class Ask(NamedTuple):
    """What one loop asks of the sampler. Its controls count its rows from 0."""

    rows: HostRows
    take: Callable[[Summaries], Commit | None]  # It gets those rows' summaries.
    controls: Sequence[Controls] = ()
    bitmask: Bitmask | None = None  # for its last row
    rehearse: Callable[[], None] = lambda: None  # It warms the CPU's caches for `take`.


class LoopByLoopCohort(Cohort):
    """Each loop makes its own rows, and takes their summaries by itself."""

    def __init__(self, asks: Sequence[Ask]) -> None:
        self.rows = join_rows([ask.rows for ask in asks])
        self._asks = asks
        self._spans: list[slice] = []  # each loop's rows
        bitmasks = {}
        controls = []
        first_row = 0
        for ask in asks:
            end_row = first_row + len(ask.rows.tokens)
            self._spans.append(slice(first_row, end_row))
            controls += [each.shifted(first_row) for each in ask.controls]
            if ask.bitmask is not None:
                bitmasks[end_row - 1] = ask.bitmask
            first_row = end_row
        self.bitmasks, self.controls = bitmasks, controls

    def advance(self, summaries: Summaries) -> dict[int, Commit]:
        commits = {}
        for index, (ask, span) in enumerate(zip(self._asks, self._spans, strict=True)):
            if commit := ask.take(summaries[span]):
                commits[index] = commit
        return commits

    def rehearse(self) -> None:
        self._asks[0].rehearse()  # The others run the same code.


class PrefillCohort(Cohort):
    """Prefill chunks need no prediction, but each asks for one at its last token.

    That token attends to all the KV so far, so a finite summary shows that the KV is fit to share.
    """

    def __init__(self, last_tokens: Sequence[int]) -> None:
        self.rows = greedy_rows(last_tokens)

    def advance(self, summaries: Summaries) -> dict[int, Commit]:
        return {}
