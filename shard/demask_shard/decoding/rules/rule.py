from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import Settings
from demask_shard.decoding.blocks import Blocks, Mask, Memory
from demask_shard.decoding.predictions import Floats, Ids, Predictions
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import Measure

# By name, an [N, 1] column for each setting that the rule reads.
SettingColumns = Mapping[str, NDArray[Any]]


class Biases(NamedTuple):
    """What is added to some logits before the candidate is chosen. Both arrays are [N, B, K]."""

    token_ids: Ids  # NO_BIAS in unused entries
    amounts: Floats


class Blend(NamedTuple):
    """Inputs that stand in for a block's tokens. Both arrays are [N, B]."""

    token_ids: Ids
    shares: Floats  # each token's share in a blend with the mask, or NO_BLEND


class Rule(ABC):
    """Denoises N blocks at once.

    Its methods are pure, and no block's result depends on another's.
    """

    reads: ClassVar[tuple[str, ...]]  # the settings that matter to it
    revises: ClassVar[bool] = False  # whether it may change a token that it has written
    # Whether `early_stop` ends a request as soon as a stop id has no mask before it.
    stops_within_block: ClassVar[bool] = False
    measures: ClassVar[tuple[Measure, ...]] = ()  # all that `measure` can ask for

    @abstractmethod
    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        """Returns the blocks after one step.

        Predictions mean something only where `rows` asked for them.
        """

    def for_model(self, traits: Traits) -> "Rule":
        """The rule as it runs on one model. Most need to know nothing of it."""
        return self

    def measure(self, settings: Settings) -> Measure:
        """What it needs of each row besides the summary."""
        return Measure.NONE

    def sampled(self, blocks: Blocks) -> Mask:
        """The positions whose candidates are drawn at the request's temperature, not greedily."""
        return blocks.writable

    def new_memory(self, block_length: int) -> Memory:
        """What it remembers of one block that has just been opened, with a leading axis of 1."""
        return {}

    def rows(self, blocks: Blocks) -> Mask:
        """The positions that need a prediction in the next step."""
        return blocks.writable if self.revises else blocks.masked

    def biases(self, blocks: Blocks, settings: SettingColumns) -> Biases | None:
        """The biases for the next step."""
        return None

    def sources(self, blocks: Blocks) -> Ids | None:
        """If it moves tokens: the column that each position's token came from in the last step."""
        return None

    def blend(self, blocks: Blocks) -> Blend | None:
        """What the model sees in the next step, if not simply the tokens."""
        return None


def confidence_of_masks(blocks: Blocks, predictions: Predictions) -> Floats:
    """Positions without a mask get -1, which is below every confidence and every threshold."""
    return np.where(blocks.masked, predictions.confidence, -1.0)


def best_masks(blocks: Blocks, scores: Floats, counts: NDArray[Any]) -> Mask:
    """Marks each block's [N, 1] `counts` masks with the highest scores. Ties go to the left."""
    order = np.argsort(np.where(blocks.masked, -scores, np.inf), axis=1, kind="stable")
    is_best: Mask = np.argsort(order, axis=1) < counts
    return blocks.masked & is_best


def most_confident_mask(blocks: Blocks, confidence: Floats) -> Mask:
    """Marks one mask in each block that has any. In a tie it is the leftmost."""
    best = confidence.argmax(axis=1, keepdims=True)
    is_best: Mask = np.arange(confidence.shape[1]) == best
    return blocks.masked & is_best
