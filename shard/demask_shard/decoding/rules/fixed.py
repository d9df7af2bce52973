import math

from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule


class Fixed(Rule):
    """Spreads a block's masks evenly over `steps` steps, the most confident first."""

    reads = ("steps",)

    def select(self, predictions: Predictions, threshold: float) -> list[int]:
        quota = math.ceil(len(self.masked) / (self.settings.steps - self.step))
        return sorted(self.masked, key=predictions.confidence.__getitem__, reverse=True)[:quota]
