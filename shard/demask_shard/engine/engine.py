"""The engine's loop: schedule, launch, collect, update."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol

from demask_shard.decoding.loops.loop import Loop
from demask_shard.engine.step import Step
from demask_shard.running.packing import pack
from demask_shard.running.runner import Runner
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.limits import Limits
from demask_shard.scheduling.messages import Cancel, Failure, Load, Report, Request, Update
from demask_shard.scheduling.progress import StepStats
from demask_shard.scheduling.scheduler import Scheduler
from demask_shard.step.rows import Summaries


class Front(Protocol):
    """Where requests come from and reports go. Requests must be valid: the server checks them."""

    def receive(self, wait: bool) -> Iterable[Request | Cancel]:
        """The messages that have arrived. With `wait`, it may block until there is one."""

    def send(self, report: Report) -> None: ...


class Engine:
    """Runs on rank 0, which alone schedules and chooses tokens, so that the ranks cannot diverge.

    A step's inputs depend on the last step's results, so the GPU is idle from `collect` to the next
    launch. All work that can wait is therefore done after that launch.
    """

    def __init__(self, runner: Runner, loop: type[Loop], *, mask_id: int, limits: Limits, prefix_cache: bool) -> None:
        self.runner = runner
        self.limits = limits
        self.scheduler = Scheduler(limits)
        self.share: Callable[[object], None] = lambda _: None  # Hands what is launched to the other ranks.
        self._loop = loop
        self._mask_id = mask_id
        self._prefix_cache = prefix_cache
        self._arrivals = itertools.count()
        self._forwards = 0
        self._unreported: tuple[Step, StepStats] | None = None
        self._failures: list[Update] = []

    def run(self, front: Front) -> NoReturn:
        while True:
            self.step(front)

    def step(self, front: Front) -> None:
        self._receive(front, wait=self.idle)
        began = time.monotonic()
        schedule = self.scheduler.schedule()
        for job in self.scheduler.overflow():
            self._fail(job, Failure.QUEUE_FULL)
        if not schedule.tokens:
            self.report(front)
            return

        inputs = pack(schedule.segments())
        self.share(inputs)
        self.runner.launch_layers(inputs)

        # The GPU is busy from here until `collect` returns.
        self.report(front)
        step = Step(schedule)
        self.share(step.rows)
        self.runner.launch_head(step.rows)
        result = self.runner.collect(meanwhile=lambda: self._receive(front, wait=False))

        self._update(step, result.summaries)
        self._unreported = (step, StepStats(began, time.monotonic(), result.experts_touched))

    def report(self, front: Front) -> None:
        """Sends the last step's updates, if they have not been sent, and the present load."""
        updates, self._failures = self._failures, []
        seconds = 0.0
        if self._unreported:
            step, stats = self._unreported
            self._unreported = None
            updates += step.report(stats)
            seconds = stats.ended - stats.began
            self._publish_prefixes(step.schedule.decoding)
        front.send(Report(updates, self.load, seconds))

    @property
    def idle(self) -> bool:
        return not (self.scheduler.jobs or self._unreported or self._failures)

    @property
    def load(self) -> Load:
        scheduler = self.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            free_pages=scheduler.pool.free,
            total_pages=scheduler.pool.total,
            forwards=self._forwards,
        )

    def _receive(self, front: Front, wait: bool) -> None:
        for message in front.receive(wait):
            if isinstance(message, Request):
                loop = self._loop(message.prompt, message.max_tokens, message.settings, self._mask_id)
                self.scheduler.add(Job(message, loop, next(self._arrivals), self._prefix_cache))
            elif message.key in self.scheduler.jobs:
                self._abandon(self.scheduler.jobs[message.key])

    def _update(self, step: Step, summaries: Summaries) -> None:
        self._forwards += 1
        finished, not_finite = step.advance(summaries)
        for job in not_finite:
            if not job.is_abandoned:
                self._fail(job, Failure.NOT_FINITE)
        # Other requests may be waiting for the prompts' pages, and finished requests are about to lose theirs.
        self._publish_prefixes([*step.schedule.prompts, *finished])
        for job in finished:
            if not job.is_abandoned:
                self.scheduler.remove(job)

    def _publish_prefixes(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.is_running:
                job.publish_prefix(self.scheduler.pool)

    def _fail(self, job: Job, failure: Failure) -> None:
        self._abandon(job)
        self._failures.append(Update(job.request.key, failure=failure))

    def _abandon(self, job: Job) -> None:
        job.is_abandoned = True
        self.scheduler.remove(job)
