"""Decides which requests hold pages, and which take part in each step."""

from demask_shard.decoding.segment import Segment
from demask_shard.engine.job import Job
from demask_shard.engine.pages import PagePool

PREFILL_SHARE = 4  # a prompt is sure of one in this many of a step's tokens, however many requests are decoding


class Scheduler:
    """Admits in order of arrival. A request takes all its pages on admission, so none is ever stopped for memory."""

    def __init__(self, pool: PagePool, max_running: int, max_waiting: int, token_budget: int) -> None:
        self.pool = pool
        self.running: dict[int, Job] = {}  # the one that has gone longest without a step comes first
        self.waiting: dict[int, Job] = {}
        self._max_running, self._max_waiting, self._token_budget = max_running, max_waiting, token_budget
        self._prompt_starved = False  # the last step's streams were too large to leave the oldest prompt its share

    def add(self, job: Job) -> bool:
        """Returns False, and keeps nothing, if the queue is full."""
        self.waiting[job.request.key] = job
        self._admit()
        if len(self.waiting) > self._max_waiting:
            del self.waiting[job.request.key]
            return False
        return True

    def remove(self, key: int) -> None:
        """Frees whatever the request holds, if it is still here."""
        self.waiting.pop(key, None)
        if job := self.running.pop(key, None):
            self.pool.release(job.pages)
        self._admit()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_running:
            key, job = next(iter(self.waiting.items()))
            if not job.admit(self.pool):
                return
            self.running[key] = self.waiting.pop(key)

    def next_step(self) -> list[tuple[Job, Segment]]:
        """Decoding goes first, so a long prompt stalls no stream. Prompts share what is left, the oldest first."""
        decoding = [job for job in self.running.values() if not job.loop.prefilling]
        prefilling = [job for job in self.running.values() if job.loop.prefilling]
        reserved = max(self._token_budget // PREFILL_SHARE, prefilling[0].loop.smallest_segment) if prefilling else 0

        turns = [(decoding, self._token_budget - reserved), (prefilling, self._token_budget)]
        if self._prompt_starved:
            turns = [(prefilling[:1], reserved), (decoding, self._token_budget)]

        step: list[tuple[Job, Segment]] = []
        used = 0
        for jobs, limit in turns:
            for job in jobs:
                smallest = job.loop.smallest_segment
                if used + smallest <= limit or not step:  # a segment that exceeds the budget runs alone
                    segment = job.loop.next_segment(max(smallest, limit - used))
                    step.append((job, segment))
                    used += len(segment.token_ids)

        self._prompt_starved = bool(prefilling) and all(job is not prefilling[0] for job, _ in step)
        for job, segment in step:
            if segment.rows:
                self.running[job.request.key] = self.running.pop(job.request.key)
        return step
