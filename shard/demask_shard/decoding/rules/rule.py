from abc import ABC, abstractmethod
from typing import ClassVar

from demask_common.settings import Settings
from demask_shard.decoding.block import Block
from demask_shard.decoding.segment import Predictions


class Rule(ABC):
    """Denoises one block. An instance lives as long as its block, and so does any state that it keeps."""

    reads: ClassVar[tuple[str, ...]]  # the settings that matter to it

    def __init__(self, block: Block, settings: Settings) -> None:
        self.block, self.settings = block, settings
        self.step = 0  # within the block
        self.masked = block.masked()  # as it was before the current step
        self.finished = False

    def rows(self) -> list[int]:
        """The positions that need a prediction in the next step."""
        return self.masked

    @abstractmethod
    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        """The positions that take their candidate in this step."""

    def apply(self, predictions: Predictions, threshold: float) -> None:
        """Takes one step. The loop passes the threshold, since it may raise it above the setting."""
        for position in self.select(predictions, threshold):
            self.block.canvas[position] = predictions[position].token
        self.step += 1
        self.masked = self.block.masked()
        self.finished = not self.masked
