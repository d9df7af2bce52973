from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence, Set
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.cohort import Cohort
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.penalties import Tally
from demask_shard.decoding.predictions import Ids
from demask_shard.decoding.steering import Steering
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import Measure
from demask_shard.step.pages import PageTable
from demask_shard.step.segments import Segment, Visibility


class Offer(NamedTuple):
    """What a request asks of its next decoding step. The scheduler takes all of it or none."""

    segments: list[Segment]
    tokens: int  # in all of them


class Loop(ABC):
    """Decodes one request. It offers segments to a step, and a cohort brings it the results.

    With an exact cache, its canvas and its rule's state are all that it needs to go on, so it can
    lose its KV at any time.
    """

    reads: ClassVar[tuple[str, ...]]  # the settings that matter under any rule
    rules: ClassVar[tuple[str, ...]]
    default_max_tokens: ClassVar[int]
    # Whether the canvas is rounded up to a multiple of the block length.
    whole_blocks: ClassVar[bool] = False
    # Whether blocks begin where the prompt ends, and the answer is rounded up to whole ones.
    whole_answer_blocks: ClassVar[bool] = False
    # The defaults that replace the model's when a request changes to this loop.
    own_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()
    # Whether a position's KV is independent of later blocks. Only such KV can be shared or rebuilt.
    exact_cache: ClassVar[bool] = False
    keeps_embeddings: ClassVar[bool] = False  # whether its rows may keep expected embeddings
    measures: ClassVar[tuple[Measure, ...]] = ()  # what it asks of the sampler besides summaries
    fills_holes: ClassVar[bool] = False  # whether a part of its answer can be given

    visibility: Visibility
    positions_needed: int  # how far its next step's KV reaches
    scratch_pages = 0  # how many its segments use in one step

    def __init__(
        self, prompt: list[int], max_tokens: int, settings: Settings, traits: Traits
    ) -> None:
        self.settings = settings
        self.traits = traits
        self.mask_id = traits.mask_id
        self.prompt_length = len(prompt)
        self.answer_end = len(prompt) + max_tokens
        self.length = self.answer_end
        if self.whole_blocks:
            self.length += -self.length % settings.block_length
        elif self.whole_answer_blocks:
            self.length += -max_tokens % settings.block_length
        # The model's input at each position.
        # A spare block at the end lets a cut block be read as a whole one.
        self.canvas = np.full(self.length + settings.block_length, self.mask_id, np.int32)
        self.canvas[: len(prompt)] = prompt

        self.table = PageTable()
        self.cached = 0  # The positions below this have their final KV.
        self.prefill_end = 0  # While `cached` is below this, the request is in prefill.
        self.steps = 0  # A forward that only prefills, seeds or drafts is not a step.
        self.stop_ids: Set[int] = frozenset()
        # Whether a stop id may end a block with masks after it, where the rule allows that.
        self.may_leave_masks = settings.early_stop
        self.matcher: Matcher | None = None
        self.steering: Steering | None = None
        # The answer began here, on this shard or on an earlier one.
        self.answer_start = self.prompt_length
        self._given: Ids | None = None  # the answer with masks in its holes, if it has any
        self._offer: Offer | None = None

    def give(self, answer: Sequence[int]) -> None:
        """Takes the whole answer, with masks in its holes. It must come before the first step."""
        assert self.fills_holes
        self._given = np.array(answer, np.int32)
        done = self.prompt_length - self.answer_start
        self.canvas[self.prompt_length : self.answer_end] = self._given[done:]

    def constrain(self, matcher: Matcher) -> None:
        """Holds the answer to a grammar. This must come before the first step."""
        self.matcher = matcher

    @property
    def offer(self) -> Offer:
        """Its next decoding step, with any prefill that is left.

        It is kept until the geometry changes.
        """
        return self._offer or self._renew_offer()

    def prefill_chunk(self, most_tokens: int) -> Segment:
        """The next part of its prefill: as many whole blocks as fit, and at least one."""
        block_length = self.visibility.block_length
        length = max(1, most_tokens // block_length) * block_length
        return self._segment(self.cached, min(self.cached + length, self.prefill_end))

    def mark_cached(self, positions: int) -> None:
        """Its pages now hold the final KV of that many positions."""
        self.cached = positions
        self._drop_offer()

    def restart_prefill(self) -> None:
        """It has no KV, and will read all its final tokens before it decodes."""
        self.prefill_end = self._final_length()
        self.mark_cached(0)

    @staticmethod
    @abstractmethod
    def largest_offer(context_length: int, max_block_length: int) -> int:
        """The most tokens that any request can need in one step, once its prefill is done."""

    @property
    @abstractmethod
    def cohort_key(self) -> Hashable:
        """Loops of one class with equal keys can form a cohort."""

    @classmethod
    @abstractmethod
    def form_cohort(cls, loops: Sequence[Self], first_tokens: Sequence[int]) -> Cohort:
        """The loops' offers have been launched.

        `first_tokens` says where each begins in the step.
        """

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether the whole canvas is decoded."""

    @abstractmethod
    def draft(self) -> list[int]:
        """The unfinished tokens that follow the final ones."""

    @abstractmethod
    def _next_segments(self) -> list[Segment]: ...

    @abstractmethod
    def _final_length(self) -> int:
        """How many positions a prefill can give their final KV."""

    def _tally(self, seen: Ids, written_end: int, upcoming: Sequence[int] = ()) -> Tally:
        """Counts the `seen` tokens, and those that the model has written up to that position."""
        assert self.steering
        answer = self.canvas[self.answer_start : written_end]
        if self._given is not None:
            answer = answer[self._given[: len(answer)] == self.mask_id]
        return self.steering.tally(seen, answer, upcoming)

    def _segment(self, start: int, end: int) -> Segment:
        """Its token ids are a view of the canvas, so it stays true as the canvas changes."""
        return Segment(start, self.canvas[start:end], self.table, self.visibility)

    def _renew_offer(self) -> Offer:
        """Loops call this once they know their next offer, while the GPU may still be busy."""
        segments = self._next_segments()
        self._offer = Offer(segments, sum([len(segment.token_ids) for segment in segments]))
        return self._offer

    def _drop_offer(self) -> None:
        self._offer = None
