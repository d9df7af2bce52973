import math
from itertools import takewhile

from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule

SETTLED = 0.9  # a block whose favourites are all this confident needs no further step


class Soft(Rule):
    """DMax's rule. It fills from the left, and rewrites all that it has filled at every step.

    A filled position enters the next forward as a blend of its favourite and the mask, so the model sees its own doubt.
    """

    reads = ("threshold",)
    revises = True

    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        confident = list(takewhile(lambda position: predictions.confidence[position] >= threshold, self.masked))
        return self.block.filled() + (confident or self.masked[:1])

    def apply(self, predictions: Predictions, threshold: float) -> list[int]:
        changes = super().apply(predictions, threshold)
        self.mixes = self._favourites(predictions)
        settled = not changes or all(confidence >= SETTLED for _, confidence in self.mixes.values())
        self.finished = not self.masked and (settled or self.step >= self.settings.block_length)
        return changes

    def _favourites(self, predictions: Predictions) -> dict[int, tuple[int, float]]:
        """Each filled position's most probable token, and its probability."""
        filled = self.block.filled()
        if not self.settings.temperature:  # so they are the candidates
            return {position: (predictions.token[position], predictions.confidence[position]) for position in filled}
        rows = predictions.in_full()
        return {p: (int(rows[p].greedy_id), math.exp(rows[p].greedy_logit - rows[p].log_norm)) for p in filled}
