from itertools import groupby

from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule, most_confident


class Hierarchy(Rule):
    """Also unmasks the best of each run of masks, at a lower bar. Tokens far apart depend less on each other."""

    reads = ("threshold", "low_threshold")

    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        selected = {position for position in self.masked if predictions.confidence[position] > threshold}
        for _, run in groupby(enumerate(self.masked), key=lambda pair: pair[1] - pair[0]):
            best = most_confident([position for _, position in run], predictions)
            if predictions.confidence[best] > self.settings.low_threshold:
                selected.add(best)
        return sorted({*selected, most_confident(self.masked, predictions)})
