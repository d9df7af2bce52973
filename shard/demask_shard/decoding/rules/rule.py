from abc import ABC, abstractmethod
from typing import ClassVar

from demask_common.settings import Settings
from demask_shard.decoding.block import Block
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.segment import Bias


class Rule(ABC):
    """Denoises one block. An instance lives as long as its block, and so does any state that it keeps."""

    reads: ClassVar[tuple[str, ...]]  # the settings that matter to it
    revises: ClassVar[bool] = False  # whether it may change a token that it has written

    def __init__(self, block: Block, settings: Settings) -> None:
        self.block, self.settings = block, settings
        self.step = 0  # within the block
        self.masked = block.masked()  # as it was before the current step
        self.finished = False
        # For the next forward, by position:
        self.biases: dict[int, Bias] = {}
        self.mixes: dict[int, tuple[int, float]] = {}  # an id that stands in for the input, and its share over the mask

    def rows(self) -> list[int]:
        """The positions that need a prediction in the next step."""
        return list(self.block.writable) if self.revises else self.masked

    @abstractmethod
    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        """The positions that take their candidate in this step."""

    def apply(self, predictions: Predictions, threshold: float) -> list[int]:
        """Takes one step, and returns the positions whose token changed.

        The loop passes the threshold, since it may raise it above the setting.
        """
        canvas, tokens, mask_id = self.block.canvas, predictions.token, self.block.mask_id
        changes = [position for position in self.select(predictions, threshold) if tokens[position] != canvas[position]]
        for position in changes:
            canvas[position] = tokens[position]
        self.step += 1
        self.masked = [position for position in self.masked if canvas[position] == mask_id]
        self.finished = not self.masked
        return changes


def most_confident(positions: list[int], predictions: Predictions) -> int:
    """The leftmost, in a tie."""
    return max(positions, key=predictions.confidence.__getitem__)
