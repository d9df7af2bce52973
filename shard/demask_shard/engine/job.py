"""One request's life in the engine."""

import time

from demask_shard.decoding.answer import Answer
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.segment import Segment
from demask_shard.engine.messages import Request, Stats, Update
from demask_shard.engine.pages import PagePool, pages_for
from demask_shard.engine.prefixes import Prefix
from demask_shard.kernels.batch import PAGE_SIZE


class Job:
    def __init__(self, request: Request, loop: Loop, shares_prefix: bool = False) -> None:
        self.request, self.loop = request, loop
        self.pages: list[int] = []
        self._prefix = Prefix(loop.canvas, loop.attention_block) if shares_prefix else None
        self._answer = Answer(request.max_tokens, request.stop_ids)
        self._stats = Stats()
        self._phase_began = time.monotonic()  # of queueing, then of prefill, then of decoding

    def admit(self, pool: PagePool) -> bool:
        """Takes all the pages that it will need, or returns False."""
        shared = self._prefix.find(pool, self.loop.prefill_length) if self._prefix else []
        if (pages := pool.take(pages_for(self.loop.length), shared)) is None:
            return False
        self.pages = pages
        self.loop.cached = self._stats.cached_tokens = len(shared) * PAGE_SIZE
        self._stats.queue_seconds = self._next_phase(time.monotonic())
        return True

    def share_prefix(self, pool: PagePool) -> None:
        """Call it only after finite predictions, which show that no NaN hides in the KV."""
        if self._prefix:
            self._prefix.publish(pool, self.pages, self.loop.cached)

    def advance(self, segment: Segment, predictions: Predictions, began: float, experts: float) -> Update | None:
        """Takes the result of a step that began at `began`. Returns an update if the caller has anything to see."""
        answer, stats = self._answer, self._stats
        first = len(self.request.prompt) + self.request.max_tokens - answer.room  # the next position to commit
        token_ids = answer.extend(self.loop.advance(segment, predictions))
        stats.forwards += 1
        if not segment.rows:
            return None

        if stats.steps == 0:
            stats.prefill_seconds = self._next_phase(began)
        stats.steps += 1
        stats.decode_seconds = time.monotonic() - self._phase_began
        stats.experts_touched += (experts - stats.experts_touched) / stats.steps

        finish = answer.finish if self.request.settings.early_stop or self.loop.finished else None
        draft_ids = self.loop.draft()[: answer.room] if self.request.drafts and not answer.finish else []
        if not (token_ids or draft_ids or finish):
            return None
        fixings = [self.loop.fixings[first + n] for n in range(len(token_ids))] if self.request.logprobs else []
        return Update(self.request.key, token_ids, draft_ids, Stats(**vars(stats)), finish, fixings=fixings)

    def _next_phase(self, now: float) -> float:
        """Returns how long the phase that ends now took."""
        elapsed, self._phase_began = now - self._phase_began, now
        return elapsed
