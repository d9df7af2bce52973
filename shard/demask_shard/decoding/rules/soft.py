import numpy as np

from demask_shard.decoding.blocks import Blocks, Memory
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import Blend, Rule, SettingColumns
from demask_shard.step.segments import NO_BLEND

CONFIDENT = 0.9  # A block whose favourites are all this probable needs no further step.


class Soft(Rule):
    """DMax's rule. It fills from the left, and rewrites all that it has filled at every step.

    A filled position enters the next step as a blend of the mask and its *favourite*, the most
    probable token. So the model sees its own doubt.
    """

    reads = ("threshold",)
    revises = True

    def new_memory(self, block_length: int) -> Memory:
        return {
            "favourites": np.zeros((1, block_length), np.int32),
            "probabilities": np.zeros((1, block_length)),
        }

    def blend(self, blocks: Blocks) -> Blend:
        filled = blocks.filled
        return Blend(
            token_ids=np.where(filled, blocks.memory["favourites"], blocks.tokens),
            shares=np.where(filled, blocks.memory["probabilities"], NO_BLEND),
        )

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        doubtful = blocks.masked & (predictions.confidence < settings["threshold"])
        before_any_doubt = ~np.logical_or.accumulate(doubtful, axis=1)
        is_first_mask = blocks.masked.cumsum(axis=1) == 1
        unmasked = blocks.masked & (before_any_doubt | is_first_mask)
        after = blocks.write(blocks.filled | unmasked, predictions)

        summary = predictions.summary()
        probabilities = np.exp(summary.greedy_logit - summary.log_norm)
        all_confident = ((probabilities >= CONFIDENT) | ~blocks.writable).all(axis=1)
        unchanged = (after.tokens == blocks.tokens).all(axis=1)
        out_of_steps = after.step[:, 0] >= blocks.tokens.shape[1]
        return after._replace(
            finished=after.finished & (all_confident | unchanged | out_of_steps),
            memory={
                "favourites": summary.greedy_id.astype(np.int32),
                "probabilities": probabilities,
            },
        )
