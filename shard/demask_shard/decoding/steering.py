"""From a request's cut-offs, penalties and biases to the controls of its rows."""

from collections.abc import Mapping, Set

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import Settings
from demask_shard.decoding.predictions import Ids
from demask_shard.step.controls import (
    ALL_TOKENS,
    RULED_OUT,
    TOP_IDS,
    TOP_LOGPROBS,
    Adjustments,
    Controls,
    CutOffs,
    HostAdjustments,
)
from demask_shard.step.rows import SUMMARY_WIDTH

TopLogprobs = dict[int, float]  # by token id, the likeliest first


class Steering:
    """It has no state: all follows from the tokens, so a request can go on anywhere."""

    def __init__(
        self,
        settings: Settings,
        *,
        logit_bias: Mapping[int, float],
        stop_ids: Set[int],
        logprobs: bool,
        top_logprobs: int,
    ) -> None:
        self.top_logprobs = top_logprobs
        self.min_tokens = settings.min_tokens
        self._settings = settings
        self._cut_offs = _cut_offs_of(settings)
        self._logprobs = logprobs
        self._biased_ids = np.array(list(logit_bias), np.int32)
        self._biases = np.array(list(logit_bias.values()), np.float32)
        self._stop_ids = np.array(list(stop_ids), np.int32)
        self._counts_answer = bool(settings.presence_penalty or settings.frequency_penalty)

    @property
    def is_idle(self) -> bool:
        has_penalty = self._counts_answer or self._settings.repetition_penalty != 1
        adjusts = has_penalty or self.min_tokens or len(self._biased_ids)
        return not (adjusts or self._cut_offs or self.top_logprobs)

    def controls(self, rows: slice, adjustments: HostAdjustments | None) -> Controls:
        wants_details = bool(self.top_logprobs or (self._logprobs and adjustments))
        return Controls(rows, self._cut_offs, adjustments, wants_details)

    def adjustments(self, seen: Ids, answer: Ids, may_stop: bool) -> HostAdjustments | None:
        """`seen` are all the final tokens, and `answer` those of them that the model wrote."""
        settings = self._settings
        repeated = seen if settings.repetition_penalty != 1 else seen[:0]
        counted, counts = np.unique(answer if self._counts_answer else [], return_counts=True)
        banned = self._stop_ids[:0] if may_stop else self._stop_ids
        all_ids = np.concatenate([self._biased_ids, repeated, counted, banned])
        token_ids = np.unique(all_ids).astype(np.int32)
        if not len(token_ids):
            return None

        biases, penalties = np.zeros((2, len(token_ids)), np.float32)
        divisors = np.ones(len(token_ids), np.float32)
        entries_of = token_ids.searchsorted
        biases[entries_of(self._biased_ids)] = self._biases
        divisors[entries_of(repeated)] = settings.repetition_penalty
        penalties[entries_of(counted)] = (
            settings.presence_penalty + settings.frequency_penalty * counts
        )
        penalties[entries_of(banned)] = -RULED_OUT
        return Adjustments(token_ids, biases, divisors, penalties)

    def top_of(self, summary: NDArray[np.float32], mask_id: int) -> TopLogprobs:
        """From one row's summary with its details. Of equals, the lower id comes first."""
        details = summary[SUMMARY_WIDTH:]
        pairs = zip(map(int, details[TOP_IDS]), details[TOP_LOGPROBS].tolist(), strict=True)
        ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
        return dict([pair for pair in ranked if pair[0] != mask_id][: self.top_logprobs])


def _cut_offs_of(settings: Settings) -> CutOffs | None:
    top_k = settings.top_k if 0 < settings.top_k < ALL_TOKENS else ALL_TOKENS
    cut_offs = CutOffs(top_k, settings.top_p, settings.min_p)
    # The sampler has the temperature in float32, in which a tiny one is 0.
    is_sampled = np.float32(settings.temperature) > 0
    return cut_offs if is_sampled and cut_offs != CutOffs() else None
