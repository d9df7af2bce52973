from demask_shard.decoding.rules.rule import Rule
from demask_shard.decoding.segment import Predictions

NEAR_TIE = 1e-5


class Threshold(Rule):
    """Unmasks every position that is confident enough, and always the most confident."""

    reads = ("threshold",)

    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        confidences = {position: predictions[position].confidence for position in self.masked}
        bar = min(threshold, max(confidences.values()) - NEAR_TIE)
        return [position for position, confidence in confidences.items() if confidence >= bar]
