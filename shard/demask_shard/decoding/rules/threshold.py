import numpy as np

from demask_shard.decoding.blocks import Blocks
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule, SettingColumns, confidence_of_masks

NEAR_TIE = 1e-5


class Threshold(Rule):
    """Unmasks every position that is confident enough, and always the most confident."""

    reads = ("threshold",)

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        confidence = confidence_of_masks(blocks, predictions)
        best = confidence.max(axis=1, keepdims=True)
        bar = np.minimum(settings["threshold"], best - NEAR_TIE)
        return blocks.write(blocks.masked & (confidence >= bar), predictions)
