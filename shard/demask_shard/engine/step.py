"""One step's requests, from its launch to its report."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from demask_shard.decoding.cohort import Cohort, PrefillCohort
from demask_shard.scheduling.budget import Schedule
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.messages import Update
from demask_shard.scheduling.progress import StepStats
from demask_shard.step.rows import Summaries, join_rows


class Outcome(NamedTuple):
    finished: list[Job]
    not_finite: list[Job]  # Their logits held NaN or infinity.


class Step:
    """Sorts a launched schedule into cohorts, which say what rows they need and take the results."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._jobs = [*schedule.decoding, *(job for job, _ in schedule.chunks)]  # in the order of their tokens
        self._first_tokens = [0]
        self._cohorts: list[tuple[Cohort, list[Job]]] = []
        self._form_decoding_cohorts()
        self._form_prefill_cohort()
        self.rows = join_rows([cohort.rows for cohort, _ in self._cohorts])

    def advance(self, summaries: Summaries) -> Outcome:
        """Gives every request its results. The GPU is idle meanwhile."""
        outcome = Outcome(finished=[], not_finite=[])
        if not np.isfinite(summaries).all():
            is_finite = np.isfinite(summaries).all(axis=1, keepdims=True)
            outcome.not_finite.extend({self._job_of(token) for token in self.rows.tokens[~is_finite.ravel()]})
            summaries = np.where(is_finite, summaries, np.float32(0))

        first_row = 0
        for cohort, jobs in self._cohorts:
            end_row = first_row + len(cohort.rows.tokens)
            for index, commit in cohort.advance(summaries[first_row:end_row]).items():
                job = jobs[index]
                job.progress.commit(commit)
                if job.progress.finish:
                    outcome.finished.append(job)
            first_row = end_row
        return outcome

    def report(self, stats: StepStats) -> list[Update]:
        """Does the rest of the step's bookkeeping, and returns what callers should see."""
        for cohort, _ in self._cohorts:
            cohort.settle()
        for job, _ in self.schedule.chunks:
            job.progress.stats.forwards += 1
        updates = [job.progress.report_step(stats) for job in self.schedule.decoding if not job.is_abandoned]
        return [update for update in updates if update]

    def _form_decoding_cohorts(self) -> None:
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, job in enumerate(self.schedule.decoding):
            alike[type(job.loop), job.loop.cohort_key].append(index)
            self._first_tokens.append(self._first_tokens[-1] + job.loop.offer.tokens)
        for indices in alike.values():
            jobs = [self._jobs[index] for index in indices]
            first_tokens = [self._first_tokens[index] for index in indices]
            cohort = jobs[0].loop.form_cohort([job.loop for job in jobs], first_tokens)
            self._cohorts.append((cohort, jobs))

    def _form_prefill_cohort(self) -> None:
        jobs = []
        last_tokens = []
        for job, chunk in self.schedule.chunks:
            job.loop.mark_cached(chunk.end)
            self._first_tokens.append(self._first_tokens[-1] + len(chunk.token_ids))
            jobs.append(job)
            last_tokens.append(self._first_tokens[-1] - 1)
        if jobs:
            self._cohorts.append((PrefillCohort(last_tokens), jobs))

    def _job_of(self, token: int) -> Job:
        return self._jobs[bisect_right(self._first_tokens, token) - 1]
