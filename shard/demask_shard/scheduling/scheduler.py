"""Decides which requests hold pages, and which take part in each step."""

from bisect import insort
from collections import Counter
from operator import attrgetter

from demask_shard.scheduling.budget import Schedule, TokenBudget
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.limits import Limits
from demask_shard.scheduling.page_pool import PagePool
from demask_shard.scheduling.prefixes import PageKey
from demask_shard.scheduling.window import Window

PRECEDENCE = attrgetter("precedence")


class Scheduler:
    """Serves requests in order of precedence: by priority, and among equals by arrival.

    A running request takes pages as its answer grows. When pages or places run out, the last
    request in that order is *preempted*: it gives its pages back and waits, keeping its tokens. The
    first is never preempted for pages, since any one request fits the cache. So every request
    finishes in turn. Pages that are lent or being pulled are out of reach meanwhile.

    Pages change hands only in `schedule`, which runs between steps. A request may therefore be
    removed while the device is still writing its pages.
    """

    def __init__(self, limits: Limits, group: int) -> None:
        """It schedules one attention group, whose pages are numbered after the last group's."""
        self.pool = PagePool(limits.total_pages, first=group * limits.total_pages)
        self.window_pool = PagePool(limits.window_pages, first=group * limits.window_pages)
        self._group = group
        # Both lists are in order of precedence.
        self.running: list[Job] = []
        self.waiting: list[Job] = []
        self._limits = limits
        self._budget = TokenBudget(limits.token_budget)

    def add(self, job: Job) -> None:
        job.group = self._group
        if self._limits.window:
            job.window = Window(self.window_pool, self._limits.window, job.loop.table)
        insort(self.waiting, job, key=PRECEDENCE)

    def remove(self, job: Job) -> None:
        if job.is_running:
            self.running.remove(job)
            job.release(self.pool)
        else:
            self.waiting.remove(job)

    def forget_prefixes(self) -> None:
        self.pool.forget()
        self.window_pool.forget()

    def schedule(self) -> Schedule:
        # Reusing a prefix frees pages, so it comes before anything that may preempt for them.
        for job in self._prompts():
            job.reuse_prefix(self.pool)
        self._grow_running()
        self._start_waiting()
        prefilled = [job for job in self.running if not job.prefilling]
        streams = [job for job in prefilled if not job.request.prefill_only]
        prompts = self._first_readers() if len(prefilled) < len(self.running) else []
        schedule = self._budget.divide(streams, [job for job in prompts if job.loan is None])
        schedule.borrowing = [job for job in prompts if job.loan is not None]
        if len(streams) < len(prefilled):
            schedule.lending = [job for job in prefilled if job.request.prefill_only]
        if self.waiting and not self.running:
            schedule.blocked = [job for job in self.waiting[:1] if job.request.prefill_only]
        if self._limits.window:
            self._move_windows(schedule)
        return schedule

    def _move_windows(self, schedule: Schedule) -> None:
        for job in self.running:
            assert job.window
            job.publish_prefix(self.pool)  # Pages that are given back can then be found again.
            job.window.slide(job.loop.cached)
        ends = [(job, job.loop.positions_needed) for job in schedule.decoding]
        for job, end in ends + [(job, chunk.end) for job, chunk in schedule.chunks]:
            assert job.window
            job.window.cover(end)

    def _grow_running(self) -> None:
        growing = [job for job in self.running if job.pages_lacking > 0]
        for job in growing:
            while job.is_running and self.pool.free < job.pages_lacking:
                victim = next(other for other in reversed(self.running) if other.preemptible)
                self._preempt(victim)
            if job.is_running:
                job.grow(self.pool)

    def _start_waiting(self) -> None:
        """No request passes one before it, or small requests could starve a large one."""
        while self.waiting and self._make_room(self.waiting[0]):
            job = self.waiting.pop(0)
            job.start(self.pool)
            insort(self.running, job, key=PRECEDENCE)

    def _make_room(self, job: Job) -> bool:
        """Returns whether the job can start, after preempting less urgent ones if that can help."""
        priority = job.request.priority
        while True:
            has_place = len(self.running) < self._limits.max_running
            someone_is_less_urgent = (
                bool(self.running) and self.running[-1].request.priority > priority
            )
            if not (has_place or someone_is_less_urgent):
                return False
            pages_short = job.free_pages_to_start(self.pool) - self.pool.free
            if has_place and pages_short <= 0:
                return True

            victims = [
                other
                for other in self.running
                if other.request.priority > priority and other.preemptible
            ]
            if not victims or (
                pages_short > 0 and not self._needs_pages_of(victims, job, pages_short)
            ):
                return False
            self._preempt(victims[-1])

    def _needs_pages_of(self, victims: list[Job], job: Job, pages_short: int) -> bool:
        """Whether the victims' pages would let the job start, and waiting a little would not."""
        key = job.next_prefix_key(self.pool)
        readers = [other for other in self._prompts() if other.precedence < job.precedence]
        if key is not None and any(other.next_prefix_key(self.pool) == key for other in readers):
            return False  # It will need fewer pages once that request has read their common prefix.

        # A page comes free only if none but victims hold it, and the job itself would not reuse it.
        holds = Counter(page for victim in victims for page in victim.pages)
        freed = {page for page, count in holds.items() if count == self.pool.holders(page)}
        return len(freed.difference(job.find_prefix(self.pool))) >= pages_short

    def _preempt(self, job: Job) -> None:
        self.running.remove(job)
        job.preempt(self.pool)
        insort(self.waiting, job, key=PRECEDENCE)

    def _prompts(self) -> list[Job]:
        return [job for job in self.running if job.prefilling]

    def _first_readers(self) -> list[Job]:
        """Of the prompts that would compute the same pages next, only the first does.

        The others reuse those pages in a later step.
        """
        readers = []
        computed: set[PageKey | None] = set()
        pulled: set[PageKey | None] = set()
        for job in self._prompts():
            key = job.next_prefix_key(self.pool)
            # A pull can stall, so only the jobs that would pull as well wait for it.
            is_claimed = key in computed or (job.loan is not None and key in pulled)
            if key is None or not is_claimed:
                (computed if job.loan is None else pulled).add(key)
                readers.append(job)
        return readers
