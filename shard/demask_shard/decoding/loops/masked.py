"""What the diffusion loops share: a rule denoises one block after another."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import Settings
from demask_shard.decoding.blocks import Blocks, join_blocks
from demask_shard.decoding.cohort import Cohort, Commit
from demask_shard.decoding.frontier import Frontier
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.penalties import Tally
from demask_shard.decoding.predictions import Ids, Predictions
from demask_shard.decoding.rules import ALL_RULES
from demask_shard.decoding.rules.rule import Blend, Rule
from demask_shard.decoding.steering import TopLogprobs
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import DETAILS_WIDTH, Controls
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import COLUMN, SUMMARY_WIDTH, HostRows, Summaries, greedy_rows
from demask_shard.step.segments import NO_BLEND, Segment


class MaskedLoop(Loop):
    fills_holes = True

    # These describe the open block, which may begin with the prompt's tail.
    block_start: int
    block_end: int
    block_inputs: Ids  # a view of the canvas, always `block_length` long
    block_state: Blocks | None  # None until `block` is called, which happens while the GPU is busy
    frontier: Frontier | None  # None without a grammar
    _answer_columns: slice  # the block's positions that belong to the answer
    top_logprobs: dict[int, TopLogprobs]  # on request, by the column of a written token
    _steps_before_block: int
    _block_tally: Tally | None  # None until `controls` needs it

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        super().__init__(prompt, max_tokens, settings, traits)
        self.rule = self._choose_rule()
        self.measure = self.rule.measure(settings)
        # It holds a share for each position, once the rule has blended an input.
        self._blend: NDArray[np.float32] | None = None
        prompt_tail = len(prompt) % settings.block_length if self.whole_blocks else 0
        self._open_block(len(prompt) - prompt_tail)

    def constrain(self, matcher: Matcher) -> None:
        super().constrain(matcher)
        self._open_block(self.block_start)

    @property
    def cohort_key(self) -> Hashable:
        return self.settings.rule, self.settings.block_length

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        return DenoisingCohort(loops, first_tokens)

    @property
    def finished(self) -> bool:
        return self.block_start == self.length

    def draft(self) -> list[int]:
        token_ids: list[int] = self.block().tokens[0, self._answer_columns].tolist()
        return token_ids

    def block(self) -> Blocks:
        """The open block, as a batch of one."""
        if self.block_state is None:
            tokens = self.block_inputs[None].copy()
            writable = np.zeros(tokens.shape, np.bool_)
            writable[0, self._answer_columns] = tokens[0, self._answer_columns] == self.mask_id
            memory = self.rule.new_memory(self.settings.block_length)
            self.block_state = Blocks.opened(tokens, writable, memory)
        return self.block_state

    @property
    def stops_within_block(self) -> bool:
        """Whether the request ends as soon as a stop id has no mask before it."""
        return self.rule.stops_within_block and self.may_leave_masks

    def has_stopped(self, tokens: Ids) -> bool:
        """Whether the open block's [B] tokens hold a stop id with no mask before it."""
        answer = tokens[self._answer_columns].tolist()
        settled = takewhile(lambda token_id: token_id != self.mask_id, answer)
        return not self.stop_ids.isdisjoint(settled)

    def rule_settings(self) -> Settings:
        """The settings that the rule gets in the next step."""
        return self.settings

    def controls(self, first_row: int, columns: NDArray[np.intp]) -> list[Controls]:
        """The controls for its rows, one for each of these columns of the open block."""
        assert self.steering
        if self._block_tally is None:
            # This is the block's first step, so the canvas holds final tokens alone.
            seen = self.canvas[self.canvas != self.mask_id]
            self._block_tally = self._tally(seen, self.block_start)
        offsets = self.block_start - self.answer_start + columns
        return self.steering.block_controls(self._block_tally, first_row, offsets)

    @abstractmethod
    def on_launch(self) -> None:
        """Its offer is running, and `steps` does not count that step yet."""

    def blend_inputs(self, blend: Blend, index: int) -> None:
        if self._blend is None:
            self._blend = np.full(len(self.canvas), NO_BLEND, np.float32)
            self._drop_offer()
        self.block_inputs[:] = blend.token_ids[index]
        block_end = self.block_start + len(self.block_inputs)
        self._blend[self.block_start : block_end] = blend.shares[index]

    def finish_block(self, blocks: Blocks, index: int) -> Commit:
        """Commits the open block, which is one of `blocks`, and opens the next."""
        if self._blend is not None:  # The block's final KV comes from its plain tokens.
            self.block_inputs[:] = blocks.tokens[index]
            self._blend[self.block_start : self.block_end] = NO_BLEND
        answer = (index, self._answer_columns)
        commit = Commit(
            token_ids=blocks.tokens[answer].tolist(),
            logprobs=blocks.logprobs[answer],
            fixed_at=blocks.fixed_at[answer] + self._steps_before_block,
        )
        if self.steering and self.steering.top_logprobs:
            columns = range(self._answer_columns.start, self._answer_columns.stop)
            tops = [self.top_logprobs.get(column, {}) for column in columns]
            commit = commit._replace(top_logprobs=tops)

        next_start = self.block_end if self._given is None else self._start_of_next_hole()
        given = self.canvas[self.block_end : next_start]
        self._open_block(next_start)
        if len(given):
            commit = commit.followed_by(given.tolist())
            self.prefill_end = self._final_length()  # They are read like a prompt.
        self._renew_offer()
        return commit

    def _choose_rule(self) -> Rule:
        return ALL_RULES[self.settings.rule].for_model(self.traits)

    def _start_of_next_hole(self) -> int:
        """Where the next block with a mask begins, or else the end of the canvas."""
        masks = np.flatnonzero(self.canvas[self.block_end : self.answer_end] == self.mask_id)
        if not len(masks):
            return self.length
        start = self.block_end + int(masks[0])
        return start - start % self.settings.block_length if self.whole_blocks else start

    def _open_block(self, start: int) -> None:
        block_length = self.settings.block_length
        self.block_start = start
        self.block_end = min(start + block_length, self.length)
        self.block_inputs = self.canvas[start : start + block_length]
        self.block_state = None
        self.positions_needed = self.block_end if self.exact_cache else self.length
        self._answer_columns = slice(max(0, self.prompt_length - start), self.block_end - start)
        self._steps_before_block = self.steps
        self._block_tally = None
        self.top_logprobs = {}
        self.frontier = None
        if self.matcher:
            answer_end = min(self.block_end, self.answer_end)
            columns = range(self._answer_columns.start, answer_end - start)
            self.frontier = Frontier(self.matcher, columns, self.mask_id, self.rule.revises)
        self._drop_offer()

    def _segment(self, start: int, end: int) -> Segment:
        segment = super()._segment(start, end)
        if self._blend is not None:
            segment.blend = self._blend[start:end]
        return segment


class DenoisingCohort(Cohort):
    """The open blocks of one rule and length. Each lies in the last segment of its loop's offer."""

    def __init__(self, loops: Sequence[MaskedLoop], first_tokens: Sequence[int]) -> None:
        self._loops = loops
        self._rule = loops[0].rule
        self._blocks = join_blocks([loop.block() for loop in loops])
        self._inputs = [loop.block_inputs for loop in loops]
        settings = [loop.rule_settings() for loop in loops]
        self._settings = {
            name: np.array([[getattr(each, name)] for each in settings])
            for name in self._rule.reads
        }

        wanted = self._rule.rows(self._blocks)
        self._has_row = wanted
        self._members, self._columns = np.nonzero(wanted)
        self.rows = self._make_rows(first_tokens)
        # By position, the row that holds its summary.
        # Positions without a row get any row, which rules ignore.
        self._row_of_position = np.zeros(wanted.shape, np.intp)
        self._row_of_position[wanted] = np.arange(len(self._members))

        self._frontiers = {i: loop.frontier for i, loop in enumerate(loops) if loop.frontier}
        self.bitmasks = {
            int(self._row_of_position[index, frontier.column]): frontier.matcher.bitmask()
            for index, frontier in self._frontiers.items()
            if frontier.is_strict
        }

        self._steered = {i: loop.steering for i, loop in enumerate(loops) if loop.steering}
        self.controls = [each for index in self._steered for each in self._controls_of(index)]
        self.controls += [
            Controls(self._rows_of(index), measure=loop.measure)
            for index, loop in enumerate(loops)
            if loop.measure
        ]
        self._stopping = [index for index, loop in enumerate(loops) if loop.stops_within_block]

        for loop in loops:
            loop.on_launch()
            loop.steps += 1

    def advance(self, summaries: Summaries) -> dict[int, Commit]:
        predictions = Predictions.gather(summaries, self._row_of_position)
        blocks = self._rule.step(self._blocks, predictions, self._settings)
        if self._frontiers:
            blocks = blocks.copy()
            for index, frontier in self._frontiers.items():
                frontier.review(blocks, index, predictions)
        for index in self._stopping:
            blocks.finished[index] |= self._loops[index].has_stopped(blocks.tokens[index])
        before, self._blocks = self._blocks, blocks
        for index, steering in self._steered.items():
            if steering.top_logprobs:
                self._note_top_logprobs(index, before, summaries)

        blend = self._rule.blend(blocks)
        if blend is None:
            for inputs, tokens in zip(self._inputs, blocks.tokens, strict=True):
                inputs[:] = tokens
        else:
            for index, loop in enumerate(self._loops):
                loop.blend_inputs(blend, index)
        finished = blocks.finished.nonzero()[0].tolist()
        return {index: self._loops[index].finish_block(blocks, index) for index in finished}

    def rehearse(self) -> None:
        width = SUMMARY_WIDTH + DETAILS_WIDTH if self.controls else SUMMARY_WIDTH
        summaries = np.zeros((len(self.rows.tokens), width), np.float32)
        # The confidences all differ, as real ones do.
        summaries[:, COLUMN.biased_log_norm] = np.arange(len(summaries)) / len(summaries)
        predictions = Predictions.gather(summaries, self._row_of_position)
        self._rule.blend(self._rule.step(self._blocks, predictions, self._settings))

    def settle(self) -> None:
        for index, loop in enumerate(self._loops):
            if not self._blocks.finished[index]:
                loop.block_state = self._blocks.single(index)

    def _rows_of(self, index: int) -> slice:
        return slice(*self._members.searchsorted([index, index + 1]).tolist())

    def _controls_of(self, index: int) -> list[Controls]:
        rows = self._rows_of(index)
        return self._loops[index].controls(rows.start, self._columns[rows])

    def _note_top_logprobs(self, index: int, before: Blocks, summaries: Summaries) -> None:
        """Records the likeliest tokens at each position that this step wrote.

        A token that has only moved keeps its own. One that a grammar wrote may have had no row.
        """
        loop, blocks = self._loops[index], self._blocks
        sources = self._rule.sources(blocks)
        earlier = dict(loop.top_logprobs)
        for column in np.flatnonzero(before.writable[index] & ~blocks.masked[index]).tolist():
            if sources is None:
                source = column
                is_new = blocks.fixed_at[index, column] == before.step[index, 0]
            else:
                source = int(sources[index, column])
                is_new = blocks.tokens[index, column] != before.tokens[index, source]

            if not is_new:
                loop.top_logprobs[column] = earlier.get(source, {})
            elif self._has_row[index, source]:
                summary = summaries[self._row_of_position[index, source]]
                loop.top_logprobs[column] = self._steered[index].top_of(summary)
            else:
                loop.top_logprobs[column] = {}

    def _make_rows(self, first_tokens: Sequence[int]) -> HostRows:
        loops, members, columns = self._loops, self._members, self._columns
        positions = np.array([loop.block_start for loop in loops])[members] + columns
        # A position plus its loop's offset is the place of its row among the step's tokens.
        offsets = [
            first_token + loop.offer.tokens - loop.offer.segments[-1].end - loop.traits.shift
            for loop, first_token in zip(loops, first_tokens, strict=True)
        ]
        rows = greedy_rows(positions + np.array(offsets)[members])

        temperatures = np.array([loop.settings.temperature for loop in loops], np.float32)
        if temperatures.any():
            seeds = np.array([loop.settings.seed for loop in loops])
            keys = noise_keys(seeds[members], positions, self._blocks.step[members, 0])
            by_row = temperatures[members] * self._rule.sampled(self._blocks)[members, columns]
            rows = rows._replace(temperatures=by_row, noise_keys=keys)

        biases = self._rule.biases(self._blocks, self._settings)
        if biases is not None:
            amounts = biases.amounts[members, columns].astype(np.float32)
            rows = rows._replace(bias_ids=biases.token_ids[members, columns], bias_amounts=amounts)
        return rows
