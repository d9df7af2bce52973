import numpy as np

from demask_shard.decoding.blocks import Blocks, Mask
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import SettingColumns
from demask_shard.decoding.rules.threshold import Threshold


class SubBlockThreshold(Threshold):
    """The threshold rule, on the leftmost sub-block that has a mask."""

    def __init__(self, sub_block_length: int) -> None:
        self._sub_block_length = sub_block_length

    def rows(self, blocks: Blocks) -> Mask:
        sub_blocks = np.arange(blocks.masked.shape[1]) // self._sub_block_length
        open_sub_block = sub_blocks[blocks.masked.argmax(axis=1, keepdims=True)]
        is_open: Mask = sub_blocks == open_sub_block
        return blocks.masked & is_open

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        seen = self.rows(blocks)
        after = super().step(blocks._replace(masked=seen), predictions, settings)
        masked = after.masked | (blocks.masked & ~seen)
        return after._replace(masked=masked, finished=~np.logical_or.reduce(masked, axis=1))
