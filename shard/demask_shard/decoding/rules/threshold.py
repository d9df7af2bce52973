from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule

NEAR_TIE = 1e-5


class Threshold(Rule):
    """Unmasks every position that is confident enough, and always the most confident."""

    reads = ("threshold",)

    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        confidences = predictions.confidence
        bar = min(threshold, max(map(confidences.__getitem__, self.masked)) - NEAR_TIE)
        return [position for position in self.masked if confidences[position] >= bar]
