"""The step: choose work, run it, record the result."""

import time
from collections.abc import Callable
from typing import NamedTuple

from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.predictions import Predictions, read_predictions
from demask_shard.decoding.segment import Segment
from demask_shard.engine.job import Job
from demask_shard.engine.limits import Limits
from demask_shard.engine.messages import Failure, Load, Request, Update
from demask_shard.engine.pages import PagePool
from demask_shard.engine.plan import Plan, pack
from demask_shard.engine.runner import Runner
from demask_shard.engine.scheduler import Scheduler


class EndedStep(NamedTuple):
    advanced: list[tuple[Job, Segment, Predictions]]
    began: float = 0.0
    ended: float = 0.0
    experts_touched: float = 0.0


class Engine:
    """Requests join and leave at any time, also during a step. They must be valid: the server checks them.

    A GPU is idle from the end of one step to the beginning of the next, so a step's report can wait until after that.
    """

    def __init__(
        self, runner: Runner, loop: type[Loop], mask_id: int | None, limits: Limits, prefix_cache: bool
    ) -> None:
        self.runner, self.limits = runner, limits
        self._loop, self._mask_id = loop, -1 if mask_id is None else mask_id
        pool = PagePool(limits.total_pages)
        self._scheduler = Scheduler(pool, limits.max_running, limits.max_waiting, limits.token_budget)
        self._prefix_cache = prefix_cache and loop.exact_cache
        self._failures: list[Update] = []
        self._forwards = 0
        self._work: list[tuple[Job, Segment]] = []  # of the step that has begun
        self._began = 0.0

    @property
    def idle(self) -> bool:
        return not (self._scheduler.running or self._failures)

    @property
    def load(self) -> Load:
        scheduler = self._scheduler
        pool = scheduler.pool
        return Load(len(scheduler.running), len(scheduler.waiting), pool.free, pool.total, self._forwards)

    def add(self, request: Request) -> None:
        loop = self._loop(request.prompt, request.max_tokens, request.settings, self._mask_id)
        if not self._scheduler.add(Job(request, loop, self._prefix_cache)):
            self._failures.append(Update(request.key, failure=Failure.QUEUE_FULL))

    def cancel(self, key: int) -> None:
        self._scheduler.remove(key)

    def step(self) -> list[Update]:
        self.begin_step()
        return self.report(self.end_step())

    def begin_step(self, share: Callable[[Plan], None] | None = None) -> None:
        """`share` hands the plan to the other ranks, which must run it too."""
        self._began, self._work = time.monotonic(), self._scheduler.next_step()
        if self._work:
            segments, placements = [segment for _, segment in self._work], [job.placement for job, _ in self._work]
            plan = pack(segments, placements, self.runner.model.tile_tokens)
            if share:
                share(plan)
            self.runner.start(plan)

    def end_step(self) -> EndedStep:
        """Its result must be reported before the next step ends."""
        work, self._work = self._work, []
        if not work:
            return EndedStep([])
        experts_touched, arrivals = self.runner.finish()
        self._forwards += 1

        advanced = []
        all_predictions = read_predictions(arrivals, [segment.rows for _, segment in work])
        for (job, segment), predictions in zip(work, all_predictions, strict=True):
            if not self._runs(job):  # it was cancelled during the step
                continue
            if predictions is None:
                self._failures.append(Update(job.request.key, failure=Failure.NOT_FINITE))
                self._scheduler.remove(job.request.key)
                continue
            job.advance(segment, predictions)
            advanced.append((job, segment, predictions))
            if job.finish:
                job.share_prefix(self._scheduler.pool)
                self._scheduler.remove(job.request.key)
        return EndedStep(advanced, self._began, time.monotonic(), experts_touched)

    def report(self, step: EndedStep) -> list[Update]:
        updates, self._failures = self._failures, []
        for job, segment, predictions in step.advanced:
            if segment.rows and self._runs(job):
                job.share_prefix(self._scheduler.pool)
            if update := job.report(segment, predictions, step.began, step.ended, step.experts_touched):
                updates.append(update)
        return updates

    def _runs(self, job: Job) -> bool:
        return self._scheduler.running.get(job.request.key) is job
