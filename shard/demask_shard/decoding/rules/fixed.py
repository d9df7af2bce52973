import numpy as np

from demask_shard.decoding.blocks import Blocks
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Rule, SettingColumns, confidence_of_masks


class Fixed(Rule):
    """Spreads a block's masks evenly over `steps` steps, the most confident first."""

    reads = ("steps",)

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        masks = blocks.masked.sum(axis=1, keepdims=True)
        steps_left = np.maximum(settings["steps"] - blocks.step, 1)
        quota = (masks + steps_left - 1) // steps_left

        # The bar is the confidence of the last position within the quota. Sorting values is much
        # quicker than sorting indices.
        confidence = confidence_of_masks(blocks, predictions)
        bar = np.sort(confidence, axis=1)[np.arange(len(quota))[:, None], -quota]
        selected = confidence >= bar
        # Of the positions that tie at the bar, the leftmost win.
        if np.count_nonzero(selected) > quota.sum():
            surplus = selected.sum(axis=1, keepdims=True) - quota
            ties = confidence == bar
            ties_from_here_on = ties[:, ::-1].cumsum(axis=1)[:, ::-1]
            selected &= ~ties | (ties_from_here_on > surplus)
        return blocks.write(selected, predictions)
