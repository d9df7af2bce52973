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
        quota = np.ceil(masks / steps_left)

        order = np.argsort(-confidence_of_masks(blocks, predictions), axis=1, kind="stable")
        rank = order.argsort(axis=1)
        return blocks.write(rank < quota, predictions)
