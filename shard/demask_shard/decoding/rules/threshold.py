import numpy as np

from demask_shard.decoding.blocks import Blocks, Mask
from demask_shard.decoding.predictions import Floats, Predictions
from demask_shard.decoding.rules.rule import Rule, SettingColumns, confidence_of_masks

NEAR_TIE = 1e-5


class Threshold(Rule):
    """Unmasks every position that is confident enough, and always the most confident."""

    reads = ("threshold",)

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        confidence = confidence_of_masks(blocks, predictions)
        selected = confident_enough(confidence, settings["threshold"])
        return blocks.write(blocks.masked & selected, predictions)


def confident_enough(confidence: Floats, threshold: Floats | float) -> Mask:
    """Along the last axis, marks all that reach the threshold, or else the best."""
    best = confidence.max(axis=-1, keepdims=True)
    selected: Mask = confidence >= np.minimum(threshold, best - NEAR_TIE)
    return selected
