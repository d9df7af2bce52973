"""The engine's loop: schedule, launch, collect, update."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, Protocol

from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_shard.decoding.loops import LOOPS, SCORERS
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.loops.scoring import Room
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.steering import Steering
from demask_shard.decoding.traits import Traits
from demask_shard.engine.compiling import Compiling
from demask_shard.engine.loans import Borrower, Lender, Ranks
from demask_shard.engine.rehearsal import rehearsals
from demask_shard.engine.waves import Outcome, Wave, form_waves
from demask_shard.running.packing import pack_lanes
from demask_shard.running.runner import Runner
from demask_shard.scheduling.budget import Schedule
from demask_shard.scheduling.groups import Groups
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.limits import Limits
from demask_shard.scheduling.messages import Cancel, Failure, Load, Report, Request, Update
from demask_shard.scheduling.progress import StepStats

LOAN_POLL_SECONDS = 0.002  # how often an engine with no step to take looks at its loans
SCORING_SHARE = 0.25  # of a step's tokens, for one request. More would slow the streams beside it.


class Front(Protocol):
    """Where requests come from and reports go. Requests must be valid: the server checks them."""

    def receive(self, wait: bool) -> Iterable[Request | Cancel]:
        """The messages that have arrived. With `wait`, it may block until there is one."""

    def send(self, report: Report) -> None: ...


class EndedStep(NamedTuple):
    schedules: list[Schedule]  # one for each attention group
    waves: list[Wave]
    stats: StepStats


class Engine:
    """Runs on rank 0, which alone schedules and chooses tokens, so that the ranks cannot diverge.

    A step's inputs depend on the last step's results, so the GPU is idle from their arrival to the
    next launch. All work that can wait is therefore done after that launch.
    """

    def __init__(
        self,
        runner: Runner,
        loop: type[Loop],
        *,
        traits: Traits,
        limits: Limits,
        prefix_cache: bool,
        tokenizer: GrammarTokenizer | None = None,
    ) -> None:
        """`loop` decodes the requests that name none."""
        self.runner = runner
        self.limits = limits
        self.groups = Groups(limits)
        # With several ranks, this hands the others all that is launched.
        self.broadcast: Callable[[Any], None] = lambda _: None
        self._loop = loop
        self._traits = traits
        self._prefix_cache = prefix_cache
        self._compiling = Compiling(tokenizer, traits)
        self._lender = Lender(limits.groups)
        self._borrower = Borrower(limits.pull_seconds)
        self._arrivals = itertools.count()
        self._forwards = 0
        self._unreported: EndedStep | None = None
        self._notices: list[Update] = []  # failures and loans, which come from no decoding step

    def run(self, front: Front) -> NoReturn:
        while True:
            self.step(front)

    def step(self, front: Front) -> None:
        self._receive(front, wait=self.idle)
        if self._borrower:
            self._borrower.advance(self._ranks())
        schedules = self.groups.schedule()
        for schedule in schedules:
            self._begin_loans(schedule)
        for job in self.groups.overflow():
            self._fail(job, Failure.QUEUE_FULL)
        most_tokens = max(schedule.tokens for schedule in schedules)
        if not most_tokens:
            self.report(front)
            self._compiling.wait_briefly()
            if self._lender or self._borrower:
                time.sleep(LOAN_POLL_SECONDS)
            return

        began = time.monotonic()
        lanes = [schedule.segments() for schedule in schedules]
        lane_length = self.runner.lane_length(most_tokens)
        inputs = pack_lanes(lanes, lane_length)
        self.broadcast(inputs)
        self.runner.launch_layers(inputs)

        # The GPU is busy now. The last step is settled first, since waves start from its state.
        self.report(front)
        waves = form_waves(schedules, lane_length)
        head_inputs = [wave.head_inputs for wave in waves]
        self.broadcast(head_inputs)
        self.runner.launch_head(head_inputs)
        idle_tasks = rehearsals(schedules, lanes, lane_length, waves)

        def meanwhile() -> None:
            self._receive(front, wait=False)
            next(idle_tasks)()

        for wave, summaries in zip(waves, self.runner.collect(meanwhile), strict=True):
            self._retire(wave.advance(summaries))
        for schedule in schedules:
            self._publish_prefixes(schedule.prefilling)  # Others may be waiting for these pages.
        self._forwards += 1
        stats = StepStats(began, time.monotonic(), self.runner.experts_touched)
        self._unreported = EndedStep(schedules, waves, stats)

    def report(self, front: Front) -> None:
        """Settles the last step if that has not been done, and sends its updates and the load."""
        updates, self._notices = self._notices, []
        ended, self._unreported = self._unreported, None
        if ended is None:
            front.send(Report(updates, self.load))
            return
        updates += self._settle(ended)
        front.send(Report(updates, self.load, seconds=ended.stats.ended - ended.stats.began))

    @property
    def idle(self) -> bool:
        has_work = self.groups.jobs or self._compiling or self._lender or self._borrower
        return not (has_work or self._unreported or self._notices)

    @property
    def load(self) -> Load:
        schedulers = self.groups.schedulers
        return Load(
            running=sum(len(each.running) for each in schedulers),
            waiting=sum(len(each.waiting) for each in schedulers) + len(self._compiling),
            free_pages=sum(each.pool.free for each in schedulers),
            total_pages=sum(each.pool.total for each in schedulers),
            forwards=self._forwards,
        )

    def _receive(self, front: Front, wait: bool) -> None:
        for message in front.receive(wait):
            if isinstance(message, Cancel):
                self._cancel(message.key)
            elif message.grammar:
                self._compiling.add(message)
            else:
                self._add(message, matcher=None)
        for request, matcher in self._compiling.take_finished():
            if matcher.has_failed:
                self._notices.append(Update(request.key, failure=Failure.GRAMMAR))
            else:
                self._add(request, matcher)

    def _add(self, request: Request, matcher: Matcher | None) -> None:
        settings = request.settings
        loop = self._loop_for(request)
        loop.stop_ids = request.stop_ids
        loop.may_leave_masks &= not request.return_tail
        loop.answer_start -= request.answer_tokens
        if matcher:
            loop.constrain(matcher)
        if request.infill_ids:
            loop.give(request.infill_ids)
        steering = Steering(
            settings,
            self._traits,
            logit_bias=request.logit_bias,
            stop_ids=request.stop_ids,
            logprobs=request.logprobs,
            top_logprobs=request.top_logprobs,
        )
        if not steering.is_idle:
            loop.steering = steering
        self.groups.add(Job(request, loop, next(self._arrivals), self._prefix_cache))

    def _loop_for(self, request: Request) -> Loop:
        prompt, settings = request.prompt, request.settings
        if request.scoring:
            step_tokens = max(1, int(self.limits.token_budget * SCORING_SHARE))
            room = Room(step_tokens, self.limits.total_pages)
            return SCORERS[self._loop](prompt, request.scoring, settings, self._traits, room)
        kind = LOOPS[settings.loop] if settings.loop else self._loop
        return kind(prompt, request.max_tokens, settings, self._traits)

    def _ranks(self) -> Ranks:
        return Ranks(self.runner.transfers, self.broadcast)

    def _begin_loans(self, schedule: Schedule) -> None:
        for job in schedule.borrowing:
            self._borrower.start(job, self.groups.pool_of(job), self._ranks())
        # Loans last for as long as other shards' queues do, so the router should not wait for them.
        for job in schedule.blocked:
            self._fail(job, Failure.QUEUE_FULL)
        for job in schedule.lending:
            loan = self._lender.lend(job, self.groups.pool_of(job), self._ranks())
            if loan is None:
                self._fail(job, Failure.QUEUE_FULL)
                continue
            self._notices.append(Update(job.request.key, stats=job.progress.stats, loan=loan))
            self.groups.remove(job)

    def _cancel(self, key: int) -> None:
        if self._lender:
            self._lender.end(key, self.runner.transfers)
        self._compiling.cancel(key)
        if key in self.groups.jobs:
            self._abandon(self.groups.jobs[key])

    def _retire(self, outcome: Outcome) -> None:
        for job, failure in outcome.failed.items():
            if not job.is_abandoned:
                self._fail(job, failure)
        for job in outcome.finished:
            if not job.is_abandoned:
                job.publish_prefix(self.groups.pool_of(job))
                self.groups.remove(job)

    def _settle(self, ended: EndedStep) -> list[Update]:
        """Does the bookkeeping that the next launch did not need.

        Returns what callers should see.
        """
        for wave in ended.waves:
            wave.settle()
        decoding = []
        for schedule in ended.schedules:
            decoding += schedule.decoding
            for job, _ in schedule.chunks:
                job.progress.stats.forwards += 1
        self._publish_prefixes(decoding)
        updates = [
            job.progress.report_step(ended.stats) for job in decoding if not job.is_abandoned
        ]
        return [update for update in updates if update]

    def _publish_prefixes(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.is_running:
                job.publish_prefix(self.groups.pool_of(job))

    def _fail(self, job: Job, failure: Failure) -> None:
        self._abandon(job)
        self._notices.append(Update(job.request.key, failure=failure))

    def _abandon(self, job: Job) -> None:
        job.is_abandoned = True
        self.groups.remove(job)
