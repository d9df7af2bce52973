"""What the loops share whose blocks begin with a *seed*.

A seed is the token that the text before a block predicts for the block's first position. It has
nothing to do with `settings.seed`, which is for noise. The forward that gives that text its final
KV also gives the seed, so it cannot share the block's first step. It counts as no step.
"""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np

from demask_shard.decoding.cohort import Ask, Cohort, Commit, LoopByLoopCohort
from demask_shard.decoding.loops.masked import MaskedLoop
from demask_shard.decoding.predictions import Predictions
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import Summaries, greedy_rows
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
        return None if self.needs_seed else super().cohort_key

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        if not loops[0].needs_seed:
            return super().form_cohort(loops, first_tokens)
        pairs = zip(loops, first_tokens, strict=True)
        return LoopByLoopCohort([loop._ask_for_seed(first_token) for loop, first_token in pairs])

    def on_launch(self) -> None:
        if self.cached < self.block_start:
            self.mark_cached(self.block_start)

    def _ask_for_seed(self, first_token: int) -> Ask:
        """The row before the block. Under a grammar it comes again, for the best allowed token."""
        count = 2 if self.matcher else 1
        rows = greedy_rows([first_token + self.offer.tokens - 1] * count)._replace(
            temperatures=np.full(count, self.settings.temperature, np.float32),
            noise_keys=noise_keys(self.settings.seed, [self.block_start] * count, 0),
        )
        controls = self.controls(0, np.zeros(count, np.intp)) if self.steering else []
        self.on_launch()
        bitmask = self.matcher.bitmask() if self.matcher else None
        return Ask(rows, self._take_seed, controls, bitmask)

    def _take_seed(self, summaries: Summaries) -> Commit | None:
        """Returns the block if the seed has finished it."""
        predictions = Predictions.gather(summaries, np.arange(len(summaries)))
        row = self.frontier.choose_seed(predictions.candidate.tolist()) if self.frontier else 0
        self.block_inputs[0] = predictions.candidate[row]
        if self.steering and self.steering.top_logprobs:
            self.top_logprobs[0] = self.steering.top_of(summaries[row])

        self.block_state = None
        block = self.block()
        block.logprobs[0, 0] = predictions.logprob[row]
        self._drop_offer()
        has_stopped = self.may_leave_masks and self.has_stopped(block.tokens[0])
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
