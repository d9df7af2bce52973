from demask_common.settings import Settings
from demask_shard.decoding.block import Block
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule, most_confident


class Joint(Rule):
    """LLaDA2.1's rule. It unmasks by threshold, and edits tokens that the model has come to doubt."""

    reads = ("threshold", "edit_threshold", "max_post_edit_steps", "penalty_lambda")
    revises = True

    def __init__(self, block: Block, settings: Settings) -> None:
        super().__init__(block, settings)
        self._post_edit_steps = 0  # those that began without a mask
        self._penalize_repeats()

    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        unmasked = [position for position in self.masked if predictions.confidence[position] > threshold]
        if self.masked and not unmasked:
            unmasked = [most_confident(self.masked, predictions)]
        return unmasked + [p for p in self.block.filled() if predictions.confidence[p] > self.settings.edit_threshold]

    def apply(self, predictions: Predictions, threshold: float) -> list[int]:
        self._post_edit_steps += not self.masked
        changes = super().apply(predictions, threshold)
        self.finished = not self.masked and (not changes or self._post_edit_steps >= self.settings.max_post_edit_steps)
        self._penalize_repeats()
        return changes

    def _penalize_repeats(self) -> None:
        block, penalty = self.block, self.settings.penalty_lambda
        if penalty:
            self.biases = {p: {block.canvas[p - 1]: -penalty} for p in block.writable if p > block.positions.start}
