"""The real engine on a pretend model, which is quick and notices any misuse of pages."""

import zlib

import numpy as np

from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.engine.engine import Engine
from demask_shard.scheduling.limits import Limits
from demask_shard.step.controls import DETAILS_WIDTH
from demask_shard.step.pages import PAGE_SIZE, pages_for
from demask_shard.step.rows import COLUMN, SUMMARY_WIDTH
from demask_shard.step.segments import Geometry
from tests.support.engines import TRAITS, Driver


class HashingRunner:
    """A slot holds its token id, and a row's candidate is a hash of all the slots that it sees."""

    experts_touched = 0.0

    def __init__(self, pages, window=0, window_pages=0, groups=1):
        self._groups = groups
        self._slots = np.full(groups * pages * PAGE_SIZE, -7, np.int32)
        self._window = window
        self._window_slots = np.full(groups * window_pages * PAGE_SIZE, -7, np.int32)
        self.segments = []  # of the last step

    def lane_length(self, tokens):
        return pages_for(tokens) * PAGE_SIZE  # as CUDA graphs pad them

    def launch_layers(self, inputs):
        self._inputs = inputs
        self.segments = [Geometry._make(row) for row in inputs.segments.tolist()]
        written = [
            self._slots_of(each, np.arange(each.start, each.start + each.length))
            for each in self.segments
        ]
        written = np.concatenate(written)
        assert len(np.unique(written)) == len(written), "two tokens share a slot"
        tokens = [inputs.token_ids[each.first_token :][: each.length] for each in self.segments]
        self._slots[written] = np.concatenate(tokens)
        self._check_lanes()
        if self._window:
            self._check_windows()

    def _check_lanes(self):
        """A segment may use only the pages of the group whose lane it lies in."""
        lane_length = len(self._inputs.token_ids) // self._groups
        for each in self.segments:
            lane = each.first_token // lane_length
            assert (each.first_token + each.length - 1) // lane_length == lane
            slots = self._slots_of(each, np.arange(each.start + each.length))
            assert (slots * self._groups // len(self._slots) == lane).all()

    def _check_windows(self):
        """Writes the sliding layers' slots, where each segment must then find all that it sees."""
        windows = []
        for each in self.segments:
            end = each.start + each.length
            sliding = each._replace(first_page=each.first_page + pages_for(end))
            seen = np.arange(max(0, each.start - self._window + 1), end)
            slots, window_slots = self._slots_of(each, seen), self._slots_of(sliding, seen)
            self._window_slots[window_slots[-each.length :]] = self._slots[slots[-each.length :]]
            windows.append((slots, window_slots))
        for slots, window_slots in windows:
            assert self._window_slots[window_slots].tolist() == self._slots[slots].tolist()

    def launch_head(self, waves):
        self._waves = waves

    def collect(self, meanwhile):
        for _ in range(3):
            meanwhile()
        return map(self._summarize, self._waves)

    def _summarize(self, wave):
        rows = wave.rows
        width = SUMMARY_WIDTH + DETAILS_WIDTH * bool(wave.controls)
        summaries = np.zeros((len(rows.tokens), width), np.float32)
        first_tokens = [each.first_token for each in self.segments]
        for row, token in enumerate(rows.tokens.tolist()):
            segment = self.segments[np.searchsorted(first_tokens, token, side="right") - 1]
            position = segment.start + token - segment.first_token
            block_start = position - (position - segment.origin) % segment.block_length
            block_end = block_start + segment.block_length
            assert block_end <= segment.start + segment.length, "the segment ends inside a block"
            seen = self._slots[self._slots_of(segment, np.arange(block_end))]
            digest = zlib.crc32(seen.tobytes(), position)
            summaries[row, [COLUMN.greedy_id, COLUMN.candidate_id]] = digest % 500
            summaries[row, [COLUMN.log_norm, COLUMN.biased_log_norm]] = digest % 97 / 50
        return summaries

    def _slots_of(self, segment, positions):
        return (
            self._inputs.pages[segment.first_page + positions // PAGE_SIZE] * PAGE_SIZE
            + positions % PAGE_SIZE
        )


def pretend_engine(
    loop=BlockDiffusion,
    pages=2000,
    budget=8192,
    max_running=128,
    max_waiting=1024,
    prefix_cache=True,
    **more_limits,
):
    limits = Limits(pages * PAGE_SIZE, max_running, max_waiting, budget, pages, **more_limits)
    return Driver(
        Engine(
            HashingRunner(pages, **more_limits),
            loop,
            traits=TRAITS,
            limits=limits,
            prefix_cache=prefix_cache,
        )
    )


def tokens_in_step(driver, requests):
    """Takes a step, and returns how many of its tokens each of the requests had."""
    scheduler, schedules = driver.engine.groups.schedulers[0], []
    schedule = scheduler.schedule
    scheduler.schedule = lambda: schedules.append(schedule()) or schedules[0]
    driver.step()
    del scheduler.schedule
    jobs = [*schedules[0].decoding, *(job for job, _ in schedules[0].chunks)]
    tokens = {
        job.request.key: each.length
        for job, each in zip(jobs, driver.engine.runner.segments, strict=False)
    }
    return [tokens.get(each.key, 0) for each in requests]
