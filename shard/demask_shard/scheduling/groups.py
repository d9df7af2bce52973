"""All of an engine's jobs. Each belongs to one attention group, which has its own scheduler."""

from operator import attrgetter

from demask_shard.scheduling.budget import Schedule
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.limits import Limits
from demask_shard.scheduling.page_pool import PagePool
from demask_shard.scheduling.scheduler import Scheduler
from demask_shard.step.pages import pages_for

# In choosing a group, a request's decoding weighs as much as this many pages of context.
PAGES_PER_JOB = 32


class Groups:
    """Without data-parallel attention there is one. A running job stays in its group."""

    def __init__(self, limits: Limits) -> None:
        self.schedulers = [Scheduler(limits, group) for group in range(limits.groups)]
        self.jobs: dict[int, Job] = {}  # by the request's key
        self._limits = limits

    def add(self, job: Job) -> None:
        self.jobs[job.request.key] = job
        self._choose(job).add(job)

    def remove(self, job: Job) -> None:
        del self.jobs[job.request.key]
        self.schedulers[job.group].remove(job)

    def pool_of(self, job: Job) -> PagePool:
        return self.schedulers[job.group].pool

    def forget_prefixes(self) -> None:
        for scheduler in self.schedulers:
            scheduler.forget_prefixes()

    def schedule(self) -> list[Schedule]:
        """The groups step together, and some may have no work."""
        schedules = [scheduler.schedule() for scheduler in self.schedulers]
        if len(schedules) > 1:
            self._move_waiting()
        return schedules

    def overflow(self) -> list[Job]:
        """After `schedule`, the newest requests for which the queue has no room.

        Preempted ones do not count.
        """
        if len(self.jobs) <= self._limits.max_waiting:
            return []
        waiting = [job for scheduler in self.schedulers for job in scheduler.waiting]
        queued = [job for job in waiting if not job.progress.has_started]
        queued.sort(key=attrgetter("arrival"))
        return queued[self._limits.max_waiting :]

    def _move_waiting(self) -> None:
        """A waiting job has no KV, so a group with no queue of its own takes it if it has room."""
        for scheduler in self.schedulers:
            firsts = [other.waiting[0] for other in self.schedulers if other.waiting]
            if firsts and not scheduler.waiting:
                job = min(firsts, key=attrgetter("precedence"))
                if self._has_room(scheduler, job):
                    self.schedulers[job.group].remove(job)
                    scheduler.add(job)

    def _has_room(self, scheduler: Scheduler, job: Job) -> bool:
        has_place = len(scheduler.running) + len(scheduler.waiting) < self._limits.max_running
        promised = sum(other.pages_lacking for other in scheduler.waiting)
        return (
            has_place and promised + job.free_pages_to_start(scheduler.pool) <= scheduler.pool.free
        )

    def _choose(self, job: Job) -> Scheduler:
        """The least loaded group that has room, counting a cached prefix in a group's favour."""
        if len(self.schedulers) == 1:
            return self.schedulers[0]

        def cost(scheduler: Scheduler) -> tuple[bool, int]:
            others = scheduler.running + scheduler.waiting
            load = sum(PAGES_PER_JOB + pages_for(other.loop.positions_needed) for other in others)
            return not self._has_room(scheduler, job), load - len(job.find_prefix(scheduler.pool))

        return min(self.schedulers, key=cost)
