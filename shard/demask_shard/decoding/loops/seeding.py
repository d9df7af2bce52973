"""What the loops share whose blocks begin with a *seed*.

A seed is the token that the text before a block predicts for the block's first position. The
forward that gives that text its final KV also gives the seed, so it cannot share the block's first
step. It counts as no step.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Self

import numpy as np

from demask_shard.decoding.cohort import Cohort, Commit
from demask_shard.decoding.loops.masked import DenoisingCohort, MaskedLoop
from demask_shard.decoding.predictions import Predictions
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import HostRows, Summaries, greedy_rows, join_rows
from demask_shard.step.segments import Segment


class SeedingLoop(MaskedLoop):
    exact_cache = True
    default_max_tokens = 1024

    @property
    def needs_seed(self) -> bool:
        """A block that opens with given tokens needs none."""
        return bool(self.block_inputs[0] == self.mask_id)

    @property
    def cohort_key(self) -> Hashable:
        return None if self.needs_seed else (super().cohort_key, self.settings.sub_block_length)

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        kind = SeedCohort if loops[0].needs_seed else DenoisingCohort
        return kind(loops, first_tokens)

    def on_launch(self) -> None:
        if self.cached < self.block_start:
            self.mark_cached(self.block_start)

    def seed_rows(self, first_token: int) -> HostRows:
        """The row before the block. Under a grammar it comes again, for the best allowed token."""
        count = 2 if self.matcher else 1
        return greedy_rows([first_token + self.offer.tokens - 1] * count)._replace(
            temperatures=np.full(count, self.settings.temperature, np.float32),
            noise_keys=noise_keys(self.settings.seed, [self.block_start] * count, 0),
        )

    def take_seed(self, summaries: Summaries) -> Commit | None:
        """Takes the summaries of `seed_rows`. Returns the block if the seed has finished it."""
        predictions = Predictions.gather(summaries, np.arange(len(summaries)))
        row = self.frontier.choose_seed(predictions.candidate.tolist()) if self.frontier else 0
        self.block_inputs[0] = predictions.candidate[row]
        if self.steering and self.steering.top_logprobs:
            self.top_logprobs[0] = self.steering.top_of(summaries[row], self.mask_id)

        self.block_state = None
        block = self.block()
        block.logprobs[0, 0] = predictions.logprob[row]
        self._drop_offer()
        has_stopped = self.settings.early_stop and self.has_stopped(block.tokens[0])
        if has_stopped or not block.masked.any():
            return self.finish_block(block, 0)
        return None

    def _final_length(self) -> int:
        # The seed's row must be forwarded again, with all else in its block of attention.
        return self.block_start - (self.visibility.block_length if self.needs_seed else 0)

    def _before_block(self) -> list[Segment]:
        """What lacks final KV before the open block, if anything does."""
        if self.cached == self.block_start:
            return []
        return [self._segment(self.cached, self.block_start)]


class SeedCohort(Cohort):
    def __init__(self, loops: Sequence[SeedingLoop], first_tokens: Sequence[int]) -> None:
        self._loops = loops
        groups = [loop.seed_rows(first) for loop, first in zip(loops, first_tokens, strict=True)]
        self._bounds = [0, *accumulate(len(rows.tokens) for rows in groups)]
        self.rows = join_rows(groups)
        bitmasks = {}
        controls = []
        for loop, first_row, end_row in zip(loops, self._bounds, self._bounds[1:], strict=False):
            if loop.matcher:
                bitmasks[end_row - 1] = loop.matcher.bitmask()
            if loop.steering:
                controls += loop.controls(first_row, np.zeros(end_row - first_row, np.intp))
            loop.on_launch()
        self.bitmasks, self.controls = bitmasks, controls

    def advance(self, summaries: Summaries) -> dict[int, Commit]:
        commits = {}
        for index, loop in enumerate(self._loops):
            if commit := loop.take_seed(summaries[self._bounds[index] : self._bounds[index + 1]]):
                commits[index] = commit
        return commits
