"""One request's life in the engine."""

import time

from demask_shard.decoding.answer import Answer, Finish
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.segment import Segment
from demask_shard.engine.messages import Request, Stats, Update
from demask_shard.engine.pages import PagePool, pages_for
from demask_shard.engine.plan import Placement
from demask_shard.engine.prefixes import Prefix
from demask_shard.kernels.batch import PAGE_SIZE


class Job:
    """The next step waits for `advance`, so all that it does not need is left to `report`."""

    placement: Placement  # from its admission on

    def __init__(self, request: Request, loop: Loop, shares_prefix: bool = False) -> None:
        self.request, self.loop = request, loop
        self.pages: list[int] = []
        self.finish: Finish | None = None
        self._prefix = Prefix(loop.canvas, loop.attention_block) if shares_prefix else None
        self._answer = Answer(request.max_tokens, request.stop_ids)
        self._stats = Stats()
        self._phase_began = time.monotonic()  # of queueing, then of prefill, then of decoding
        self._unreported: list[int] = []  # tokens of the answer
        self._next_position = len(request.prompt)  # that will be reported
        self._fixings: dict[int, tuple[float, int]] = {}  # by position, its token's log-probability and step

    def admit(self, pool: PagePool) -> bool:
        """Takes all the pages that it will need, or returns False."""
        shared = self._prefix.find(pool, self.loop.prefill_length) if self._prefix else []
        if (pages := pool.take(pages_for(self.loop.length), shared)) is None:
            return False
        self.pages, self.placement = pages, Placement.on(pages, self.loop.attention_block)
        self.loop.cached = self._stats.cached_tokens = len(shared) * PAGE_SIZE
        self._stats.queue_seconds = self._next_phase(time.monotonic())
        return True

    def share_prefix(self, pool: PagePool) -> None:
        """Call it only after finite predictions, which show that no NaN hides in the KV."""
        if self._prefix:
            self._prefix.publish(pool, self.pages, self.loop.cached)

    def advance(self, segment: Segment, predictions: Predictions) -> None:
        if token_ids := self.loop.advance(segment, predictions):
            self._unreported = self._answer.extend(token_ids)
            if self.request.settings.early_stop or self.loop.finished:
                self.finish = self._answer.finish

    def report(
        self, segment: Segment, predictions: Predictions, began: float, ended: float, experts: float
    ) -> Update | None:
        """Accounts for the step that it last advanced by. Returns an update if the caller has anything to see."""
        answer, stats = self._answer, self._stats
        stats.forwards += 1
        if not segment.rows:
            return None

        if self.request.logprobs:
            logprobs = self.loop.logprobs(segment, predictions)
            self._fixings |= {position: (logprob, stats.steps) for position, logprob in logprobs.items()}
        if stats.steps == 0:
            stats.prefill_seconds = self._next_phase(began)
        stats.steps += 1
        stats.decode_seconds = ended - self._phase_began
        stats.experts_touched += (experts - stats.experts_touched) / stats.steps

        token_ids, self._unreported = self._unreported, []
        positions = range(self._next_position, self._next_position + len(token_ids))
        self._next_position = positions.stop
        draft_ids = self.loop.draft()[: answer.room] if self.request.drafts and not answer.finish else []
        if not (token_ids or draft_ids or self.finish):
            return None
        fixings = [self._fixings.pop(position) for position in positions] if self.request.logprobs else []
        return Update(self.request.key, token_ids, draft_ids, Stats(**vars(stats)), self.finish, fixings=fixings)

    def _next_phase(self, now: float) -> float:
        """Returns how long the phase that ends now took."""
        elapsed, self._phase_began = now - self._phase_began, now
        return elapsed
