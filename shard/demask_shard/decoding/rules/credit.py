import numpy as np
from numpy.typing import NDArray

from demask_shard.decoding.blocks import Blocks, Memory
from demask_shard.decoding.predictions import Floats, Ids, Predictions
from demask_shard.decoding.rules.rule import Biases, SettingColumns
from demask_shard.decoding.rules.threshold import Threshold
from demask_shard.step.rows import NO_BIAS, Summary, widen

DECAY = 0.8
GAIN_EXPONENT = 0.2
STRENGTH = 0.7


class Credit(Threshold):
    """The threshold rule, with a bonus for a position's favourite token over several steps.

    Past credit goes to the sampler as biases. This step's gain goes to this step's favourite, which
    is known only afterwards. The gain changes one logit, so its effect is worked out here.

    Each position remembers up to K tokens and their credits. An entry whose credit is 0 is unused.
    """

    def new_memory(self, block_length: int) -> Memory:
        shape = (1, block_length, 0)
        return {"token_ids": np.zeros(shape, np.int32), "credits": np.zeros(shape)}

    def biases(self, blocks: Blocks, settings: SettingColumns) -> Biases:
        credits = blocks.memory["credits"]
        return Biases(np.where(credits > 0, blocks.memory["token_ids"], NO_BIAS), _bonus(credits))

    def step(self, blocks: Blocks, predictions: Predictions, settings: SettingColumns) -> Blocks:
        summary = predictions.summary()
        favourites = summary.greedy_id.astype(np.int32)
        token_ids, credits, entry = _find_entries(blocks.memory, favourites)
        old_credit = credits.take(entry)
        new_credit = old_credit + np.exp(GAIN_EXPONENT * (summary.greedy_logit - summary.log_norm))
        with_gain = _with_gain(predictions, summary, old_credit, new_credit)
        after = super().step(blocks, with_gain, settings)

        token_ids.put(entry, favourites)
        credits.put(entry, new_credit)
        credits *= DECAY * after.masked[..., None]
        # The spare entry is dropped again if no position has used it.
        width = credits.shape[-1] if credits[..., -1].any() else credits.shape[-1] - 1
        memory: Memory = {"token_ids": token_ids[..., :width], "credits": credits[..., :width]}
        return after._replace(memory=memory)


def _find_entries(memory: Memory, favourites: Ids) -> tuple[Ids, Floats, NDArray[np.intp]]:
    """Copies the memory with one spare entry.

    It also returns the flat index at which each position's favourite is or will be.
    """
    width = memory["credits"].shape[-1] + 1
    token_ids = widen(memory["token_ids"], width, 0)
    credits = widen(memory["credits"], width, 0)
    unused = credits == 0
    holds_favourite = ~unused & (token_ids == favourites[..., None])
    # The favourite's own entry counts 2 and an unused one 1, so argmax prefers the former.
    preference = 2 * holds_favourite.astype(np.int8) + unused
    first_entry = np.arange(0, credits.size, width).reshape(favourites.shape)
    return token_ids, credits, first_entry + preference.argmax(axis=-1)


def _with_gain(
    predictions: Predictions, summary: Summary[Floats], old_credit: Floats, new_credit: Floats
) -> Predictions:
    """What the sampler would have predicted if the favourites had had their new credit."""
    old_logit = summary.greedy_logit + _bonus(old_credit)
    new_logit = summary.greedy_logit + _bonus(new_credit)
    old_norm = summary.biased_log_norm
    new_norm = old_norm + np.log1p(np.exp(new_logit - old_norm) - np.exp(old_logit - old_norm))

    new_score = summary.greedy_score + (new_logit - old_logit)
    already_candidate = summary.greedy_id == summary.candidate_id
    favourite_wins = already_candidate | (new_score > summary.candidate_score)
    candidate = np.where(favourite_wins, summary.greedy_id, summary.candidate_id)
    biased_logit = np.where(favourite_wins, new_logit, summary.candidate_biased_logit)
    favourite_logprob = summary.greedy_logit - summary.log_norm + predictions.greedy_shift()
    return predictions._replace(
        candidate=candidate.astype(np.int32),
        confidence=np.exp(biased_logit - new_norm),
        logprob=np.where(favourite_wins, favourite_logprob, predictions.logprob),
    )


def _bonus(credit: Floats) -> Floats:
    return STRENGTH * np.log1p(credit)
