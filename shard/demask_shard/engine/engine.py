"""The step: choose work, run it, record the result."""

import time
from collections.abc import Callable

import numpy as np

from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.segment import Prediction
from demask_shard.engine.job import Job
from demask_shard.engine.limits import Limits
from demask_shard.engine.messages import Failure, Load, Request, Update
from demask_shard.engine.pages import PagePool
from demask_shard.engine.plan import Plan, pack
from demask_shard.engine.runner import Runner
from demask_shard.engine.scheduler import Scheduler


class Engine:
    """Requests join and leave between any two steps. They must be valid: the server checks them."""

    def __init__(
        self, runner: Runner, loop: type[Loop], mask_id: int | None, limits: Limits, prefix_cache: bool
    ) -> None:
        self.runner, self.limits = runner, limits
        self._loop, self._mask_id = loop, -1 if mask_id is None else mask_id
        pool = PagePool(limits.total_pages)
        self._scheduler = Scheduler(pool, limits.max_running, limits.max_waiting, limits.token_budget)
        self._prefix_cache = prefix_cache and loop.exact_cache
        self._refusals: list[Update] = []
        self._forwards = 0

    @property
    def idle(self) -> bool:
        return not (self._scheduler.running or self._refusals)

    @property
    def load(self) -> Load:
        scheduler = self._scheduler
        pool = scheduler.pool
        return Load(len(scheduler.running), len(scheduler.waiting), pool.free, pool.total, self._forwards)

    def add(self, request: Request) -> None:
        loop = self._loop(request.prompt, request.max_tokens, request.settings, self._mask_id)
        if not self._scheduler.add(Job(request, loop, self._prefix_cache)):
            self._refusals.append(Update(request.key, failure=Failure.QUEUE_FULL))

    def cancel(self, key: int) -> None:
        self._scheduler.remove(key)

    def step(self, share: Callable[[Plan], None] | None = None) -> list[Update]:
        """`share` hands the plan to the other ranks, which must run it too."""
        updates, self._refusals = self._refusals, []
        work = self._scheduler.next_step()
        if not work:
            return updates

        began = time.monotonic()
        plan = pack([segment for _, segment in work], [job.pages for job, _ in work], self.runner.model.tile_tokens)
        if share:
            share(plan)
        summaries, experts = self.runner.run(plan)
        self._forwards += 1

        for job, segment in work:
            own, summaries = summaries[: len(segment.rows)], summaries[len(segment.rows) :]
            if np.isfinite(own).all():
                predictions = dict(zip(segment.rows, map(Prediction._make, own.tolist()), strict=True))
                update = job.advance(segment, predictions, began, experts)
                if predictions:
                    job.share_prefix(self._scheduler.pool)
            else:
                update = Update(job.request.key, failure=Failure.NOT_FINITE)
            if update:
                updates.append(update)
                if update.last:
                    self._scheduler.remove(update.key)
        return updates
