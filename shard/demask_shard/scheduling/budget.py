"""Shares a step's token budget among *streams*, which are decoding, and *prompts*, in prefill."""

import itertools
from dataclasses import dataclass, field

from demask_shard.scheduling.job import Job
from demask_shard.step.segments import Segment

# This much of the token budget is reserved for prefill, so decoding cannot starve new requests.
# A long prompt leaves as much to the short ones behind it.
RESERVED_FRACTION = 0.25
# A step has a fixed cost, so in sharing steps fairly no stream counts as smaller than this
# fraction of the budget.
SMALLEST_FRACTION = 1 / 32

# Prefill *work* is counted in tokens without context. A token costs one more for every
# ATTENTION_SCALE positions before it, which is what attention adds on an H100 at LLaDA2.0-mini's
# shape.
ATTENTION_SCALE = 8192
# A prompt with more work left than this is *long*. Beside streams, this also bounds its chunks.
CHUNK_WORK = 4096
# Beside streams, a long prompt gets this much work per step on average. It rests between chunks
# rather than taking small ones, because even a small chunk reads every expert.
WORK_PER_STEP = 1024


@dataclass
class Schedule:
    """The work of one step."""

    # These jobs run their loops' offers. An offer may begin with the end of a prompt.
    decoding: list[Job] = field(default_factory=list)
    # These jobs only read a chunk of their prompts.
    chunks: list[tuple[Job, Segment]] = field(default_factory=list)
    # These are the jobs of both lists that were in prefill when the step began.
    prefilling: list[Job] = field(default_factory=list)
    # The jobs of these three take no part in the step.
    borrowing: list[Job] = field(default_factory=list)  # They wait for a loan's pages.
    lending: list[Job] = field(default_factory=list)  # They have read a prompt for another shard.
    blocked: list[Job] = field(default_factory=list)  # They would, but loans hold the pages.
    tokens: int = 0

    def segments(self) -> list[Segment]:
        segments = [segment for job in self.decoding for segment in job.loop.offer.segments]
        return segments + [chunk for _, chunk in self.chunks]


class TokenBudget:
    """Work that alone exceeds the budget gets a step to itself."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._reserve = int(tokens * RESERVED_FRACTION)
        self._prompt_was_left_out = False
        self._turns = itertools.count(1)

    def divide(self, streams: list[Job], prompts: list[Job]) -> Schedule:
        """Both lists are in order of precedence. Streams go first, so no prompt stalls them."""
        schedule = Schedule()
        prompts = _skip_resting(prompts, streams)
        if not prompts:
            self._add_streams(schedule, streams, self._tokens)
            return schedule

        first = prompts[0]
        smallest_chunk = first.loop.visibility.block_length
        if self._prompt_was_left_out and not _is_outranked(first, streams):
            # A stream and a prompt that cannot share a step take turns.
            self._add_prompts(schedule, [first], max(self._reserve, smallest_chunk), streams)
            self._add_streams(schedule, streams, self._tokens)
        else:
            reserved = 0
            if smallest_chunk <= self._reserve:
                reserved = min(self._reserve, _tokens_wanted(prompts))
            self._add_streams(schedule, streams, self._tokens - reserved)
            self._add_prompts(schedule, prompts, self._tokens, streams)
        self._prompt_was_left_out = first not in schedule.prefilling
        return schedule

    def _add_streams(self, schedule: Schedule, streams: list[Job], limit: int) -> None:
        wanted = _tokens_wanted(streams)
        if schedule.tokens + wanted <= limit:
            schedule.decoding += streams
            schedule.tokens += wanted
            for job in streams:
                job.steps_left_out = 0
            return

        for job in sorted(streams, key=self._fair_order):
            tokens = job.loop.offer.tokens
            if schedule.tokens + tokens <= limit or not schedule.tokens:
                schedule.decoding.append(job)
                schedule.tokens += tokens
                job.steps_left_out = 0
                job.last_turn = next(self._turns)
            else:
                job.steps_left_out += 1

    def _fair_order(self, job: Job) -> tuple[int, float, int]:
        """Within a priority, the stream that would get the fewest tokens per step goes first.

        So all get about equal shares, and a small block runs more often than a large one.
        """
        tokens = max(job.loop.offer.tokens, self._tokens * SMALLEST_FRACTION)
        tokens_per_step = tokens / (1 + job.steps_left_out)
        return job.request.priority, tokens_per_step, job.last_turn

    def _add_prompts(
        self, schedule: Schedule, prompts: list[Job], limit: int, streams: list[Job]
    ) -> None:
        for index, job in enumerate(prompts):
            room = limit - schedule.tokens
            if room < job.loop.visibility.block_length and schedule.tokens:
                continue
            if not _is_long(job):
                _add_prompt(schedule, job, room)
                continue

            short_ones = [later for later in prompts[index + 1 :] if not _is_long(later)]
            room -= min(int(room * RESERVED_FRACTION), _tokens_wanted(short_ones))
            if _must_make_way(job, streams):
                _add_paced_prompt(schedule, job, room)
            else:
                _add_prompt(schedule, job, room)


def _add_prompt(schedule: Schedule, job: Job, room: int) -> int:
    """Returns how many tokens it took."""
    if job.loop.offer.tokens <= room and not job.request.prefill_only:
        # The rest of the prompt shares a step with the first block.
        tokens = job.loop.offer.tokens
        schedule.decoding.append(job)
    else:
        chunk = job.loop.prefill_chunk(room)
        tokens = len(chunk.token_ids)
        schedule.chunks.append((job, chunk))
    schedule.prefilling.append(job)
    schedule.tokens += tokens
    return tokens


def _add_paced_prompt(schedule: Schedule, job: Job, room: int) -> None:
    work_per_token = _work_per_token(job)
    tokens = _add_prompt(schedule, job, min(room, int(CHUNK_WORK / work_per_token)))
    steps_of_work = round(tokens * work_per_token / WORK_PER_STEP)
    job.steps_to_rest = steps_of_work - 1


def _skip_resting(prompts: list[Job], streams: list[Job]) -> list[Job]:
    """Returns the prompts that may take a chunk. For the others, this step counts as rest."""
    awake = []
    for job in prompts:
        if job.steps_to_rest > 0 and _must_make_way(job, streams):
            job.steps_to_rest -= 1
        else:
            job.steps_to_rest = 0
            awake.append(job)
    return awake


def _tokens_wanted(jobs: list[Job]) -> int:
    return sum([job.loop.offer.tokens for job in jobs])


def _work_per_token(prompt: Job) -> float:
    return 1 + prompt.loop.cached / ATTENTION_SCALE


def _is_long(prompt: Job) -> bool:
    unread = prompt.loop.prefill_end - prompt.loop.cached
    return unread * _work_per_token(prompt) > CHUNK_WORK


def _must_make_way(prompt: Job, streams: list[Job]) -> bool:
    """A long prompt slows down only for streams that are at least as urgent."""
    return bool(streams) and streams[0].request.priority <= prompt.request.priority


def _is_outranked(prompt: Job, streams: list[Job]) -> bool:
    return bool(streams) and streams[0].request.priority < prompt.request.priority
