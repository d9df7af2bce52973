import numpy as np

from demask_shard.decoding.blocks import Blocks, Mask
from demask_shard.decoding.predictions import Floats, Predictions
from demask_shard.decoding.rules.rule import (
    Rule,
    SettingColumns,
    confidence_of_masks,
    most_confident_mask,
)


class Hierarchy(Rule):
    """Also unmasks the best of each run of masks, at a lower bar.

    Tokens far apart depend less on each other.
    """

    reads = ("threshold", "low_threshold")

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        confidence = confidence_of_masks(blocks, predictions)
        selected = confidence > settings["threshold"]
        above_low_bar = confidence > settings["low_threshold"]
        selected |= _best_of_each_run(blocks.masked, confidence) & above_low_bar
        selected |= most_confident_mask(blocks, confidence)
        return blocks.write(selected, predictions)


def _best_of_each_run(masked: Mask, confidence: Floats) -> Mask:
    """Marks the most confident of each run of neighbouring masks. In a tie it is the leftmost."""
    opens_run = masked.copy()
    opens_run[:, 1:] &= ~masked[:, :-1]

    # From here on, the masks of all blocks form one flat list.
    confidences = confidence[masked]
    run_starts = np.flatnonzero(opens_run[masked])
    run_of_mask = np.cumsum(opens_run[masked]) - 1
    is_best = confidences == np.maximum.reduceat(confidences, run_starts)[run_of_mask]
    places = np.flatnonzero(masked)
    leftmost_best = np.minimum.reduceat(np.where(is_best, places, masked.size), run_starts)

    marks = np.zeros_like(masked)
    marks.flat[leftmost_best] = True
    return marks
