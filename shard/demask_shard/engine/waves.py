"""Connects the requests of a launched step with the rows that they need, and with the results."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from demask_shard.decoding.cohort import Cohort, PrefillCohort
from demask_shard.scheduling.budget import Schedule
from demask_shard.scheduling.job import Job
from demask_shard.scheduling.messages import Failure
from demask_shard.step.rows import HeadInputs, Summaries, join_rows

# From this many streams on, the last quarter of them forms a second wave. The host then applies
# the first wave's rules while the GPU computes the second, at the price of reading the head again.
TWO_WAVES_FROM = 48


class Member(NamedTuple):
    """A request's place in a step."""

    job: Job
    first_token: int
    end_token: int


class Outcome(NamedTuple):
    finished: list[Job]
    failed: dict[Job, Failure]


class Wave:
    """Requests whose rows go through the head together, sorted into cohorts."""

    def __init__(self, decoding: list[Member], reading: list[Member]) -> None:
        self._members = decoding + reading
        self._cohorts: list[tuple[Cohort, list[Job]]] = []

        alike: dict[Hashable, list[Member]] = defaultdict(list)
        for member in decoding:
            loop = member.job.loop
            alike[type(loop), loop.cohort_key].append(member)
        for members in alike.values():
            loops = [member.job.loop for member in members]
            cohort = loops[0].form_cohort(loops, [member.first_token for member in members])
            self._cohorts.append((cohort, [member.job for member in members]))
        if reading:
            cohort = PrefillCohort([member.end_token - 1 for member in reading])
            self._cohorts.append((cohort, [member.job for member in reading]))
        self.head_inputs = _join_cohorts([cohort for cohort, _ in self._cohorts])
        self._matchers = {job: job.loop.matcher for job, _, _ in decoding if job.loop.matcher}

    def advance(self, summaries: Summaries) -> Outcome:
        """Gives every request its results. The next step waits for this."""
        outcome = Outcome(finished=[], failed={})
        if not np.isfinite(summaries).all():
            is_finite = np.isfinite(summaries).all(axis=1, keepdims=True)
            failed_tokens = self.head_inputs.rows.tokens[~is_finite.ravel()]
            for job, first, end in self._members:
                if ((failed_tokens >= first) & (failed_tokens < end)).any():
                    outcome.failed[job] = Failure.NOT_FINITE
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
        for job, matcher in self._matchers.items():
            if matcher.has_failed:
                outcome.failed.setdefault(job, Failure.GRAMMAR)
        return outcome

    def rehearse(self) -> None:
        for cohort, _ in self._cohorts:
            cohort.rehearse()

    def settle(self) -> None:
        for cohort, _ in self._cohorts:
            cohort.settle()


def _join_cohorts(cohorts: list[Cohort]) -> HeadInputs:
    bitmasks = {}
    controls = []
    first_row = 0
    for cohort in cohorts:
        for row, bitmask in cohort.bitmasks.items():
            bitmasks[first_row + row] = bitmask
        for run in cohort.controls:
            controls.append(run.shifted(first_row))
        first_row += len(cohort.rows.tokens)
    return HeadInputs(join_rows([cohort.rows for cohort in cohorts]), bitmasks, controls)


def form_waves(schedules: list[Schedule], lane_length: int) -> list[Wave]:
    """Each schedule has a lane. This also tells every loop that its segments have been launched."""
    decoding = []
    reading = []
    for lane, schedule in enumerate(schedules):
        tokens = lane * lane_length
        for job in schedule.decoding:
            decoding.append(Member(job, tokens, tokens + job.loop.offer.tokens))
            tokens += job.loop.offer.tokens
        for job, chunk in schedule.chunks:
            reading.append(Member(job, tokens, tokens + len(chunk.token_ids)))
            tokens += len(chunk.token_ids)
            job.loop.mark_cached(chunk.end)

    if len(decoding) < TWO_WAVES_FROM:
        return [Wave(decoding, reading)]
    cut = len(decoding) * 3 // 4
    return [Wave(decoding[:cut], reading=[]), Wave(decoding[cut:], reading)]
