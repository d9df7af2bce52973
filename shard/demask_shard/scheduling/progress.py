"""One request's answer and statistics, on their way to the caller."""

import time
from copy import copy
from typing import NamedTuple

from demask_shard.decoding.answer import Answer, Finish
from demask_shard.decoding.cohort import Commit
from demask_shard.decoding.loops.loop import Loop
from demask_shard.scheduling.messages import Request, Stats, Tail, Update


class StepStats(NamedTuple):
    began: float  # by time.monotonic
    ended: float
    experts_touched: float


class Progress:
    """`commit` delays the next launch, so it does the minimum. `report_step` does the rest."""

    def __init__(self, request: Request, loop: Loop) -> None:
        self.stats = Stats()
        self.finish: Finish | None = None
        self.has_started = False
        self._request = request
        self._loop = loop
        self._answer = Answer(request.max_tokens, request.stop_ids)
        self._decoding_forwards = 0
        self._phase_began = time.monotonic()  # of queueing, then of prefill, then of decoding
        # It holds the answer's part of a commit, and the whole commit.
        self._unreported: tuple[list[int], Commit] | None = None

    def on_start(self) -> None:
        if not self.has_started:
            self.has_started = True
            self.stats.queue_seconds = self._next_phase(time.monotonic())

    def commit(self, commit: Commit) -> None:
        self._unreported = (self._answer.extend(commit.token_ids), commit)
        if self._request.settings.early_stop or self._loop.finished:
            self.finish = self._answer.finish

    def report_step(self, step: StepStats) -> Update | None:
        """Accounts for a decoding step. Returns an update if the caller has anything to see."""
        self._count(step)
        token_ids, commit = self._unreported or ([], None)
        self._unreported = None
        draft_ids = []
        if self._request.drafts and not self._answer.finish:
            draft_ids = self._loop.draft()[: self._answer.room]
        if not (token_ids or draft_ids or self.finish):
            return None

        update = Update(
            self._request.key, token_ids, draft_ids, stats=copy(self.stats), finish=self.finish
        )
        if commit and self._request.logprobs:
            update.logprobs = commit.logprobs[: len(token_ids)].tolist()
            update.fixed_at = commit.fixed_at[: len(token_ids)].tolist()
            update.top_logprobs = list(commit.top_logprobs[: len(token_ids)])
        if commit and token_ids and self._request.return_tail and self._answer.finish:
            rest = slice(len(token_ids), None)
            logprobs, fixed_at = commit.logprobs[rest].tolist(), commit.fixed_at[rest].tolist()
            update.tail = Tail(commit.token_ids[rest], logprobs, fixed_at)
        return update

    def _count(self, step: StepStats) -> None:
        stats = self.stats
        if self._decoding_forwards == 0:
            stats.prefill_seconds = self._next_phase(step.began)
        self._decoding_forwards += 1
        stats.steps = self._loop.steps
        stats.forwards += 1
        stats.decode_seconds = step.ended - self._phase_began
        surplus = step.experts_touched - stats.experts_touched
        stats.experts_touched += surplus / self._decoding_forwards

    def _next_phase(self, now: float) -> float:
        """Returns how long the phase that ends now took."""
        elapsed = now - self._phase_began
        self._phase_began = now
        return elapsed
