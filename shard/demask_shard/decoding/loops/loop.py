from abc import ABC, abstractmethod
from typing import ClassVar

from demask_common.settings import Settings
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.segment import Segment


class Loop(ABC):
    """Decodes one request, by offering a segment to each step and taking its predictions."""

    reads: ClassVar[tuple[str, ...]]  # the settings that matter under any rule
    rules: ClassVar[tuple[str, ...]]
    default_max_tokens: ClassVar[int]
    whole_blocks: ClassVar[bool] = False  # whether the canvas is rounded up to a multiple of the block length
    exact_cache: ClassVar[bool] = False  # whether a prefix's KV is independent of what follows, and can be shared
    smooths: ClassVar[bool] = False  # whether its segments may keep vectors

    def __init__(self, prompt: list[int], max_tokens: int, settings: Settings, mask_id: int) -> None:
        self.settings, self.mask_id = settings, mask_id
        self.prompt_length = len(prompt)
        self.length = len(prompt) + max_tokens  # positions that need KV
        if self.whole_blocks:
            self.length += -self.length % settings.block_length
        self.canvas = prompt + [mask_id] * (self.length - len(prompt))
        self.cached = 0  # positions below this have their final KV
        self.steps = 0

    @property
    def attention_block(self) -> int:
        """A position attends up to the end of its own block of this length: 1 is causal."""
        return self.settings.block_length

    @property
    def prefill_length(self) -> int:
        """Before the first step, `cached` may be raised up to here, in whole blocks, if that KV is at hand."""
        return self.prompt_length - self.prompt_length % self.attention_block

    @staticmethod
    @abstractmethod
    def longest_segment(context_length: int, max_block_length: int) -> int:
        """The most that `smallest_segment` can ever be."""

    @property
    @abstractmethod
    def prefilling(self) -> bool:
        """Whether it still has prompt to read, and so can use any number of tokens."""

    @property
    @abstractmethod
    def smallest_segment(self) -> int:
        """The fewest tokens with which it can advance."""

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether the whole canvas is decoded."""

    @abstractmethod
    def next_segment(self, budget: int) -> Segment:
        """The next work, in at most `budget` tokens, which is at least `smallest_segment`."""

    @abstractmethod
    def advance(self, segment: Segment, predictions: Predictions) -> list[int]:
        """Takes the result of its last segment, and returns the tokens that became final."""

    @abstractmethod
    def logprobs(self, segment: Segment, predictions: Predictions) -> dict[int, float]:
        """After `advance`: by position, the raw log-probability of each token that it wrote."""

    @abstractmethod
    def draft(self) -> list[int]:
        """The unfinished tokens that follow the final ones."""
