"""Shares a step's token budget among streams and prompts.

*Streams* are decoding, and *prompts* are in prefill.
"""

import itertools
from dataclasses import dataclass, field

from demask_shard.scheduling.job import Job
from demask_shard.step.segments import Segment

# A quarter of the token budget is reserved for prefill, so decoding cannot starve new requests.
PREFILL_SHARE = 4

# Prefill *work* is counted in tokens without context. A token costs one more for every
# ATTENTION_SCALE positions before it, which is what attention adds on an H100 at LLaDA2.0-mini's
# shape.
ATTENTION_SCALE = 8192
# A prompt with more work left than this is *long*.
# While others decode, this also bounds its chunks.
CHUNK_WORK = 4096
# A long prompt then gets this much work per step on average. It rests between chunks rather than
# taking small ones, because even a small chunk reads every expert.
WORK_PER_STEP = 1024


@dataclass
class Schedule:
    """The work of one step."""

    decoding: list[Job] = field(default_factory=list)  # Each runs its loop's offer.
    # Each of these only reads part of a prompt.
    chunks: list[tuple[Job, Segment]] = field(default_factory=list)
    prompts: list[Job] = field(default_factory=list)  # those of both lists that were in prefill
    tokens: int = 0

    def segments(self) -> list[Segment]:
        segments = [segment for job in self.decoding for segment in job.loop.offer.segments]
        return segments + [chunk for _, chunk in self.chunks]


class TokenBudget:
    """Work that alone exceeds the budget gets a step to itself."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._prompt_was_left_out = False
        self._turns = itertools.count(1)

    def divide(self, streams: list[Job], prompts: list[Job]) -> Schedule:
        """Both lists are in order of precedence.

        Streams go first, so that no prompt stalls them.
        """
        schedule = Schedule()
        prompts = [job for job in prompts if not _rests(job, streams)]
        if not prompts:
            self._add_streams(schedule, streams, self._tokens)
            return schedule

        reserved = max(self._tokens // PREFILL_SHARE, prompts[0].loop.visibility.block_length)
        if self._prompt_was_left_out:  # A stream and a prompt that cannot share a step take turns.
            _add_prompts(schedule, prompts[:1], reserved, streams)
            self._add_streams(schedule, streams, self._tokens)
        else:
            self._add_streams(schedule, streams, self._tokens - reserved)
            _add_prompts(schedule, prompts, self._tokens, streams)
        self._prompt_was_left_out = prompts[0] not in schedule.prompts
        return schedule

    def _add_streams(self, schedule: Schedule, streams: list[Job], limit: int) -> None:
        wanted = sum([job.loop.offer.tokens for job in streams])
        if schedule.tokens + wanted <= limit:
            schedule.decoding += streams
            schedule.tokens += wanted
            for job in streams:
                job.steps_left_out = 0
            return

        for job in sorted(streams, key=_fair_order):
            tokens = job.loop.offer.tokens
            if schedule.tokens + tokens <= limit or not schedule.tokens:
                schedule.decoding.append(job)
                schedule.tokens += tokens
                job.steps_left_out = 0
                job.last_turn = next(self._turns)
            else:
                job.steps_left_out += 1


def _fair_order(job: Job) -> tuple[int, float, int]:
    """Within a priority, the stream that would get the fewest tokens per step goes first.

    So all get about equal shares of the budget, and a small block runs more often than a large one.
    """
    tokens_per_step = job.loop.offer.tokens / (1 + job.steps_left_out)
    return job.request.priority, tokens_per_step, job.last_turn


def _add_prompts(schedule: Schedule, prompts: list[Job], limit: int, streams: list[Job]) -> None:
    for job in prompts:
        loop = job.loop
        room = limit - schedule.tokens
        if room < loop.visibility.block_length and schedule.tokens:
            continue

        work_per_token = 1 + loop.cached / ATTENTION_SCALE
        is_long = (loop.prefill_end - loop.cached) * work_per_token > CHUNK_WORK
        is_paced = is_long and _must_make_way(job, streams)
        if is_paced:
            room = min(room, int(CHUNK_WORK / work_per_token))

        if loop.offer.tokens <= room:  # The rest of the prompt shares a step with the first block.
            tokens = loop.offer.tokens
            schedule.decoding.append(job)
        else:
            chunk = loop.prefill_chunk(room)
            tokens = len(chunk.token_ids)
            schedule.chunks.append((job, chunk))
        schedule.prompts.append(job)
        schedule.tokens += tokens
        job.steps_to_rest = round(tokens * work_per_token / WORK_PER_STEP) - 1 if is_paced else 0


def _rests(prompt: Job, streams: list[Job]) -> bool:
    """Counts this step towards the prompt's rest, if it has one."""
    if prompt.steps_to_rest <= 0 or not _must_make_way(prompt, streams):
        return False
    prompt.steps_to_rest -= 1
    return True


def _must_make_way(prompt: Job, streams: list[Job]) -> bool:
    """A prompt slows down only for streams that are at least as urgent."""
    return bool(streams) and streams[0].request.priority <= prompt.request.priority
