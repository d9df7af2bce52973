"""Loops that score a given continuation. They commit it whole, with the scores as its logprobs."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import Settings
from demask_shard.decoding import maskings
from demask_shard.decoding.answer import Scoring
from demask_shard.decoding.cohort import Ask, Cohort, Commit, LoopByLoopCohort
from demask_shard.decoding.loops.loop import Loop
from demask_shard.decoding.maskings import Masking
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.steering import TopLogprobs
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import Controls
from demask_shard.step.pages import PAGE_SIZE, pages_for
from demask_shard.step.rows import Summaries, greedy_rows
from demask_shard.step.segments import Segment, Visibility

# This bias makes a token the candidate of its row, whose summary then holds the token's own logit.
TARGET_BIAS = 1e20


class Room(NamedTuple):
    """What one request may take."""

    step_tokens: int  # It takes more only if one masking needs more.
    pages: int


class Targets(NamedTuple):
    """What a step scores. Each array has one entry per row."""

    places: NDArray[np.intp]  # of the row, among the tokens that the request brings to the step
    positions: NDArray[np.intp]  # of the token that it scores
    weights: NDArray[np.float64]


class Scorer(Loop):
    methods: ClassVar[tuple[str, ...]]

    def __init__(
        self, prompt: list[int], scoring: Scoring, settings: Settings, traits: Traits, room: Room
    ) -> None:
        super().__init__(prompt, len(scoring.token_ids), settings, traits)
        self.canvas[self.prompt_length : self.answer_end] = scoring.token_ids
        self._scoring = scoring
        self._room = room
        self._scores = np.zeros(len(scoring.token_ids))
        self._tops: list[TopLogprobs] = []
        self._begin()

    @staticmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        """Beyond its room, no scorer needs a larger step than its model's own loop does."""
        return context_length

    @property
    def cohort_key(self) -> Hashable:
        return None

    @classmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        pairs = zip(loops, first_tokens, strict=True)
        return LoopByLoopCohort([loop._ask(first_token) for loop, first_token in pairs])

    def draft(self) -> list[int]:
        return []

    def _ask(self, first_token: int) -> Ask:
        targets = self._targets()
        count = len(targets.positions)
        rows = greedy_rows(first_token + targets.places)._replace(
            bias_ids=self.canvas[targets.positions, None],
            bias_amounts=np.full((count, 1), TARGET_BIAS, np.float32),
        )
        wants_tops = self.steering and self.steering.top_logprobs
        controls = [Controls(slice(0, count), wants_details=True)] if wants_tops else []
        return Ask(rows, lambda summaries: self._take(targets, summaries), controls)

    def _take(self, targets: Targets, summaries: Summaries) -> Commit | None:
        logprobs = Predictions.gather(summaries, np.arange(len(summaries))).logprob
        np.add.at(self._scores, targets.positions - self.prompt_length, targets.weights * logprobs)
        if self.steering and self.steering.top_logprobs:
            self._tops += map(self.steering.top_of, summaries)
        self.steps += 1
        self._move_on()
        if not self.finished:
            return None
        fixed_at = np.zeros(len(self._scores), np.int32)
        return Commit(self._scoring.token_ids, self._scores, fixed_at, self._tops)

    @abstractmethod
    def _begin(self) -> None:
        """Sets the visibility, and prepares the first step."""

    @abstractmethod
    def _targets(self) -> Targets:
        """What its next step scores."""

    @abstractmethod
    def _move_on(self) -> None:
        """Its step has been scored."""


class CausalScorer(Scorer):
    """The row of each position gives the exact probability of the next token."""

    methods = ("chain",)
    exact_cache = True

    def _begin(self) -> None:
        self.visibility = Visibility(block_length=1)
        self._score_from(self.prompt_length)

    @property
    def finished(self) -> bool:
        return self._next_position == self.answer_end

    def _targets(self) -> Targets:
        positions = np.arange(self._next_position, self.positions_needed + 1)
        return Targets(positions - 1 - self.cached, positions, np.ones(len(positions)))

    def _move_on(self) -> None:
        self.mark_cached(self.positions_needed)
        self._score_from(self.positions_needed + 1)

    def _score_from(self, position: int) -> None:
        self._next_position = position
        self.positions_needed = min(position + self._room.step_tokens, self.answer_end) - 1

    def _next_segments(self) -> list[Segment]:
        return [self._segment(self.cached, self.positions_needed)]

    def _final_length(self) -> int:
        return self._next_position - 1


class MaskedScorer(Scorer):
    """Each masking is a segment on scratch pages, so many of them share a step."""

    methods = ("chain", "elbo")

    @abstractmethod
    def _spans(self) -> list[range]: ...

    @abstractmethod
    def _extent(self, span: range) -> range:
        """The positions that a masking of this span forwards. They begin on a page boundary."""

    def _begin(self) -> None:
        spans = self._spans()
        # All before the last extent is read once, unmasked, for the maskings to attend to.
        # Only those positions need pages that last.
        self.positions_needed = self._extent(spans[-1]).start
        largest = max(pages_for(len(self._extent(span))) for span in spans)
        wanted = max(largest, pages_for(self._room.step_tokens))
        self.scratch_pages = min(wanted, self._room.pages - pages_for(self.positions_needed))
        self._maskings = itertools.chain.from_iterable(map(self._maskings_of, spans))
        self._upcoming = next(self._maskings, None)
        self._fill_batch()
        if self._upcoming is None:  # One step does it all, perhaps with fewer pages.
            self.scratch_pages = sum(map(self._pages_of, self._batch))

    @property
    def finished(self) -> bool:
        return not self._batch

    def _maskings_of(self, span: range) -> Iterator[Masking]:
        if self._scoring.method == "elbo":
            return maskings.elbo(span, self._scoring.samples, self.settings.seed)
        return maskings.chain(span)

    def _pages_of(self, masking: Masking) -> int:
        return pages_for(len(self._extent(masking.span)))

    def _fill_batch(self) -> None:
        """Takes as many maskings as the scratch pages hold."""
        self._batch: list[Masking] = []
        free_pages = self.scratch_pages
        while self._upcoming and self._pages_of(self._upcoming) <= free_pages:
            free_pages -= self._pages_of(self._upcoming)
            self._batch.append(self._upcoming)
            self._upcoming = next(self._maskings, None)

    def _next_segments(self) -> list[Segment]:
        segments = []
        if self.cached < self.positions_needed:
            segments.append(self._segment(self.cached, self.positions_needed))
        page = 0
        for masking in self._batch:
            extent = self._extent(masking.span)
            token_ids = self.canvas[extent.start : extent.stop].copy()
            token_ids[masking.masked - extent.start] = self.mask_id
            segments.append(
                Segment(
                    extent.start, token_ids, self.table, self.visibility, first_scratch_page=page
                )
            )
            page += self._pages_of(masking)
        return segments

    def _targets(self) -> Targets:
        parts = []
        first_token = self.positions_needed - self.cached
        for masking in self._batch:
            extent = self._extent(masking.span)
            places = first_token + masking.scored - self.traits.shift - extent.start
            parts.append(Targets(places, masking.scored, np.full(len(places), masking.weight)))
            first_token += len(extent)
        return Targets._make(map(np.concatenate, zip(*parts, strict=True)))

    def _move_on(self) -> None:
        self._fill_batch()
        self.mark_cached(self.positions_needed)

    def _final_length(self) -> int:
        return self.positions_needed


class FullAttentionScorer(MaskedScorer):
    """Every position sees the masks, so each masking forwards the prompt too."""

    def _begin(self) -> None:
        self.visibility = Visibility(block_length=self.length)
        super()._begin()

    def _spans(self) -> list[range]:
        return [range(self.prompt_length, self.answer_end)]

    def _extent(self, span: range) -> range:
        return range(self.length)


class BlockScorer(MaskedScorer):
    """A block is scored after the unmasked ones before it. Past the text, it holds masks."""

    whole_blocks = True
    exact_cache = True

    def _begin(self) -> None:
        self.visibility = Visibility(self.settings.block_length)
        super()._begin()

    def _spans(self) -> list[range]:
        block_length = self.settings.block_length
        first_block = self.prompt_length - self.prompt_length % block_length
        return [
            range(max(start, self.prompt_length), min(start + block_length, self.answer_end))
            for start in range(first_block, self.answer_end, block_length)
        ]

    def _extent(self, span: range) -> range:
        block_length = self.settings.block_length
        # A shifted model scores a block's first token from the block before it.
        first_row = span.start - self.traits.shift
        start = first_row - first_row % math.lcm(block_length, PAGE_SIZE)
        block_end = math.ceil(span.stop / block_length) * block_length
        return range(start, block_end)
