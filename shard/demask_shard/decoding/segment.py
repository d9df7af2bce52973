"""What a request asks of one forward, and what it gets back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from demask_shard.kernels.batch import Summary

Bias = dict[int, float]  # by token id, the amount added to its logit


@dataclass(slots=True)
class Segment:
    """A run of positions whose KV is written to the request's pages. Mappings are keyed by position."""

    start: int
    token_ids: list[int]
    attention_block: int  # a position attends up to the end of its own block of this length: 1 is causal
    rows: Sequence[int] = ()  # the positions that need a prediction; none in a prefill
    temperature: float = 0.0
    seed: int = 0
    noise_step: int = 0
    biases: Mapping[int, Bias] = field(default_factory=dict)
    mixes: Mapping[int, float] = field(default_factory=dict)  # the input token's share in a blend with the mask
    smoothing: Mapping[int, float] = field(default_factory=dict)  # the weight of the position's kept vector
    keeps: bool = False  # whether each row's expected embedding is kept for later steps


class Prediction(Summary):
    """The model's view of one position. Confidences come from the whole vocabulary, without noise or temperature."""

    __slots__ = ()

    @property
    def token(self) -> int:
        return int(self.candidate_id)

    @property
    def confidence(self) -> float:
        return math.exp(self.candidate_logit - self.biased_log_norm)

    @property
    def greedy_token(self) -> int:
        return int(self.greedy_id)

    @property
    def greedy_confidence(self) -> float:
        return math.exp(self.greedy_logit - self.log_norm)


Predictions = Mapping[int, Prediction]  # by position
