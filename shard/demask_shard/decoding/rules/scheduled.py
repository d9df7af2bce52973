import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.blocks import Blocks, Memory
from demask_shard.decoding.predictions import Floats, Predictions
from demask_shard.decoding.rules.rule import Rule, SettingColumns, best_masks
from demask_shard.step.controls import MEASURED, Measure

MEASURES = {"entropy": Measure.ENTROPY, "margin": Measure.MARGIN, "confidence": Measure.NONE}


class Scheduled(Rule):
    """Dream's rule. A schedule of `steps` ticks says how many masks each tick fills.

    A tick that would fill none is skipped, and costs no step.
    """

    reads = ("steps", "rank_by", "schedule_eps")
    stops_within_block = True
    measures = (Measure.ENTROPY, Measure.MARGIN)

    def measure(self, settings: Settings) -> Measure:
        return MEASURES[settings.rank_by]

    def new_memory(self, block_length: int) -> Memory:
        return {"next_tick": np.zeros((1, 1), np.intp)}

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        masks = blocks.masked.sum(axis=1, keepdims=True)
        last_tick = settings["steps"] - 1
        pace = 1 - settings["schedule_eps"]

        # These are [N, ticks]. The last tick fills all that is left, and so would any after it.
        ticks = blocks.memory["next_tick"] + np.arange(settings["steps"].max())
        ticks = np.minimum(ticks, last_tick)
        quotas = np.floor(masks * pace / (settings["steps"] - ticks * pace))
        quotas = np.where(ticks == last_tick, masks, quotas)

        first_busy = (quotas > 0).argmax(axis=1, keepdims=True)
        quota = np.take_along_axis(quotas, first_busy, axis=1)
        selected = best_masks(blocks, _scores(predictions, settings), quota)
        next_tick = np.take_along_axis(ticks, first_busy, axis=1) + 1
        return blocks.write(selected, predictions)._replace(memory={"next_tick": next_tick})


def _scores(predictions: Predictions, settings: SettingColumns) -> Floats:
    rank_by = settings["rank_by"]
    if (rank_by == "confidence").all():  # Then the rows may have no details.
        return predictions.confidence
    measured = predictions.detail(MEASURED)
    return np.select(
        [rank_by == "entropy", rank_by == "margin"], [-measured, measured], predictions.confidence
    )
