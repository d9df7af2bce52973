"""DiffusionGemma's loop.

It has its name from the model's authors, who call the open block a canvas. In the code below, as in
every loop, `canvas` holds all of a request's positions.
"""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.cohort import Ask, Cohort, Commit, LoopByLoopCohort
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.noisy_block import REJECTED, NoisyBlock
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import DETAILS_WIDTH, Controls, Measure
from demask_shard.step.noise import noise_keys, uniform_ids
from demask_shard.step.rows import SUMMARY_WIDTH, HostRows, Summaries, greedy_rows, join_rows
from demask_shard.step.segments import Pass, Segment, Visibility

# A lower temperature changes nothing more, and float32 might round it to 0.
LOWEST_TEMPERATURE = 1e-20


class Canvas(Loop):
    """Rewrites a block of random tokens until it stops changing. There is no mask.

    Finished text is encoded causally, in the same forward as the next block's first step. Each step
    also sees the embeddings that the last one expected, which lie in the request's pages. So a
    request that loses its pages starts its block again, and the same noise gives the same block.
    """

    reads = (
        "temperature",
        "seed",
        "block_length",
        "early_stop",
        "max_denoising_steps",
        "t_max",
        "t_min",
        "entropy_bound",
        "stability_threshold",
        "confidence_threshold",
    )
    rules = ()
    default_max_tokens = 1024
    whole_answer_blocks = True
    exact_cache = True
    keeps_embeddings = True
    measures = (Measure.TEMPERED_ENTROPY,)

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.visibility = Visibility(block_length=1)
        self._open_block(len(prompt))

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        return min(context_length, 2 * max_block_length)

    @property
    def cohort_key(self) -> Hashable:
        return None

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        pairs = zip(loops, first_tokens, strict=True)
        return LoopByLoopCohort([loop._ask(first_token) for loop, first_token in pairs])

    @property
    def finished(self) -> bool:
        return self._block_start == self.length

    def draft(self) -> list[int]:
        token_ids: list[int] = self.block.tokens.tolist() if self.block.steps else []
        return token_ids

    def restart_prefill(self) -> None:
        """The kept embeddings went with the pages, so the open block starts again.

        This is also called before the first step, once any grammar and steering are set.
        """
        self.steps -= self.block.steps
        self.matcher = self.block.matcher_at_start or self.matcher
        self._open_block(self._block_start)
        super().restart_prefill()

    def _ask(self, first_token: int) -> Ask:
        bitmask = self.matcher.bitmask() if self.matcher and self.block.is_under_repair else None
        ask = Ask(self._rows(first_token), self._advance, self._controls(), bitmask, self._rehearse)
        self.mark_cached(self._block_start)
        self.steps += 1
        return ask

    def _rows(self, first_token: int) -> HostRows:
        """A row for each position, and during a repair one more, for the best allowed token."""
        end_token = first_token + self.offer.tokens
        places = np.arange(end_token - self.settings.block_length, end_token)
        rows = greedy_rows(places)._replace(
            temperatures=np.full(len(places), self._temperature(), np.float32),
            noise_keys=self._noise_keys,
            keep_slots=self.table.slots(self._positions),
        )
        if not self.block.is_under_repair:
            return rows
        return join_rows([rows, greedy_rows([places[self.block.frontier]])])

    def _controls(self) -> list[Controls]:
        length = self.settings.block_length
        controls = [Controls(slice(0, length), measure=Measure.TEMPERED_ENTROPY)]
        if self.steering is None:
            return controls
        tally = self._tally(self.canvas[: self._block_start], self._block_start)
        # A repair's row counts as one more column. That only matters to min_tokens, which never
        # goes with a grammar.
        columns = np.arange(length + self.block.is_under_repair)
        tokens_so_far = self._block_start - self.answer_start
        return controls + self.steering.block_controls(tally, 0, tokens_so_far + columns)

    def _advance(self, summaries: Summaries) -> Commit | None:
        """Returns the block if it is finished."""
        block = self.block
        kept_inputs = block.step(summaries)
        if not block.is_finished:
            self._renoise()
            is_kept = kept_inputs != REJECTED
            self.canvas[self._positions[is_kept]] = kept_inputs[is_kept]
            return None

        self.canvas[self._positions] = block.tokens
        commit = block.commit(first_step=self.steps - block.steps)
        self._open_block(self._block_start + self.settings.block_length)
        return commit

    def _rehearse(self) -> None:
        """Runs the code of `_advance` on a block that it throws away, to warm the CPU's caches."""
        length = self.settings.block_length
        summaries = np.zeros((length, SUMMARY_WIDTH + DETAILS_WIDTH), np.float32)
        NoisyBlock(self.settings, None, None, answer_columns=length).step(summaries)
        uniform_ids(noise_keys(0, self._positions, 0), self.traits.vocab_size)

    def _temperature(self) -> float:
        settings = self.settings
        steps_left = max(1, settings.max_denoising_steps - self.block.steps)
        share = steps_left / settings.max_denoising_steps
        scheduled = settings.t_min + (settings.t_max - settings.t_min) * share
        return max(scheduled * (settings.temperature or 1), LOWEST_TEMPERATURE)

    def _open_block(self, start: int) -> None:
        self._block_start = start
        self._positions = np.arange(start, start + self.settings.block_length)
        self.positions_needed = start + self.settings.block_length
        self.block = NoisyBlock(
            self.settings, self.matcher, self.steering, answer_columns=self.answer_end - start
        )
        self._renoise()

    def _renoise(self) -> None:
        """Fills the block with the random tokens of its next step."""
        self._noise_keys = noise_keys(self.settings.seed, self._positions, self.block.steps)
        self.canvas[self._positions] = uniform_ids(self._noise_keys, self.traits.vocab_size)
        self._drop_offer()

    def _next_segments(self) -> list[Segment]:
        start, length = self._block_start, self.settings.block_length
        block = self._segment(start, start + length)
        block.visibility = Visibility(length, origin=start)
        block.kind = Pass.CANVAS
        if self.block.steps:
            block.smoothing = np.ones(length, np.float32)
        return [self._segment(self.cached, start), block] if self.cached < start else [block]

    def _final_length(self) -> int:
        return self._block_start
