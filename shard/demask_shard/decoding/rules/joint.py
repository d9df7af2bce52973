import numpy as np

from demask_shard.decoding.blocks import Blocks, Memory
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.rule import (
    Biases,
    Rule,
    SettingColumns,
    confidence_of_masks,
    most_confident_mask,
)
from demask_shard.step.rows import NO_BIAS


class Joint(Rule):
    """LLaDA2.1's rule.

    It unmasks by threshold, and edits tokens that the model has come to doubt.
    """

    reads = ("threshold", "edit_threshold", "max_post_edit_steps", "penalty_lambda")
    revises = True

    def new_memory(self, block_length: int) -> Memory:
        # It counts the steps that began without a mask.
        return {"post_edit_steps": np.zeros((1, 1), np.int32)}

    def biases(self, blocks: Blocks, settings: SettingColumns) -> Biases | None:
        """Penalises the token to each position's left."""
        penalty = settings["penalty_lambda"]
        if not penalty.any():
            return None
        neighbours = np.full_like(blocks.tokens, NO_BIAS)
        neighbours[:, 1:] = np.where(penalty > 0, blocks.tokens[:, :-1], NO_BIAS)
        amounts = np.broadcast_to(-penalty, neighbours.shape)
        return Biases(neighbours[..., None], amounts[..., None])

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        confidence = confidence_of_masks(blocks, predictions)
        unmasked = (confidence > settings["threshold"]) | most_confident_mask(blocks, confidence)
        edited = blocks.filled & (predictions.confidence > settings["edit_threshold"])
        after = blocks.write(unmasked | edited, predictions)

        without_masks = ~blocks.masked.any(axis=1, keepdims=True)
        post_edit_steps = blocks.memory["post_edit_steps"] + without_masks
        out_of_steps = (post_edit_steps >= settings["max_post_edit_steps"])[:, 0]
        unchanged = (after.tokens == blocks.tokens).all(axis=1)
        finished = after.finished & (unchanged | out_of_steps)
        return after._replace(finished=finished, memory={"post_edit_steps": post_edit_steps})
