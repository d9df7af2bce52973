from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demask_shard.decoding.blocks import Blocks, Mask, Memory
from demask_shard.decoding.predictions import Floats, Ids, Predictions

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

    @abstractmethod
    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        """Returns the blocks after one step.

        Predictions mean something only where `rows` asked for them.
        """

    def new_memory(self, block_length: int) -> Memory:
        """What it remembers of one block that has just been opened, with a leading axis of 1."""
        return {}

    def rows(self, blocks: Blocks) -> Mask:
        """The positions that need a prediction in the next step."""
        return blocks.writable if self.revises else blocks.masked

    def biases(self, blocks: Blocks, settings: SettingColumns) -> Biases | None:
        """The biases for the next step."""
        return None

    def blend(self, blocks: Blocks) -> Blend | None:
        """What the model sees in the next step, if not simply the tokens."""
        return None


def confidence_of_masks(blocks: Blocks, predictions: Predictions) -> Floats:
    """Positions without a mask get -1, which is below every confidence and every threshold."""
    return np.where(blocks.masked, predictions.confidence, -1.0)


def most_confident_mask(blocks: Blocks, confidence: Floats) -> Mask:
    """Marks one mask in each block that has any. In a tie it is the leftmost."""
    best = confidence.argmax(axis=1, keepdims=True)
    is_best: Mask = np.arange(confidence.shape[1]) == best
    return blocks.masked & is_best
