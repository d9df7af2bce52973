import math

import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.block import Block
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules.threshold import Threshold
from demask_shard.kernels.batch import Summary
from demask_shard.kernels.noise import gumbel, noise_keys

DECAY = 0.8
GAIN_EXPONENT = 0.2
STRENGTH = 0.7


class Credit(Threshold):
    """The threshold rule, with a bonus for a token that has been a position's favourite over several steps.

    Past credit goes to the head as biases. This step's gain is for this step's favourite, which only the head can
    tell. It changes one logit, so its effect is worked out here from the row's summary.
    """

    def __init__(self, block: Block, settings: Settings) -> None:
        super().__init__(block, settings)
        self._credits: dict[int, dict[int, float]] = {position: {} for position in self.masked}  # then by token id

    def apply(self, predictions: Predictions, threshold: float) -> list[int]:
        summaries = predictions.in_full()
        for position, noise in zip(self.masked, self._favourites_noise(summaries), strict=True):
            token, logit, norm = self._gain(position, summaries[position], noise)
            predictions.token[position], predictions.confidence[position] = token, math.exp(logit - norm)
        changes = super().apply(predictions, threshold)
        self._credits = {p: {token: DECAY * c for token, c in self._credits[p].items()} for p in self.masked}
        self.biases = {p: {token: _bonus(c) for token, c in row.items()} for p, row in self._credits.items()}
        return changes

    def _gain(self, position: int, summary: Summary, noise: float) -> tuple[int, float, float]:
        """Credits the favourite. Returns the candidate, its biased logit and the row's normaliser after that."""
        favourite, candidate, credits = int(summary.greedy_id), int(summary.candidate_id), self._credits[position]
        old_logit = summary.greedy_logit + _bonus(credits.get(favourite, 0.0))
        gain = math.exp(summary.greedy_logit - summary.log_norm) ** GAIN_EXPONENT
        credits[favourite] = credits.get(favourite, 0.0) + gain
        logit, old_norm = summary.greedy_logit + _bonus(credits[favourite]), summary.biased_log_norm
        norm = old_norm + math.log1p(math.exp(logit - old_norm) - math.exp(old_logit - old_norm))
        if favourite == candidate or logit + noise > summary.candidate_score:
            return favourite, logit, norm
        return candidate, summary.candidate_logit, norm

    def _favourites_noise(self, summaries: dict[int, Summary]) -> list[float]:
        """What the head added to the score of each masked position's favourite."""
        if not self.settings.temperature:
            return [0.0] * len(self.masked)
        keys = noise_keys(self.settings.seed, self.masked, self.step)
        favourites = np.array([[int(summaries[position].greedy_id)] for position in self.masked])
        return [self.settings.temperature * float(draw) for draw in gumbel(keys, favourites)[:, 0]]


def _bonus(credit: float) -> float:
    return STRENGTH * math.log1p(credit)
