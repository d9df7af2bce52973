"""From the tokens so far to the adjustments of a row's logits."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from demask_common.settings import Settings
from demask_shard.decoding.predictions import Ids
from demask_shard.step.controls import RULED_OUT, Adjustments, HostAdjustments


class Tally:
    """Counts the tokens that a request's penalties are about."""

    def __init__(
        self,
        settings: Settings,
        logit_bias: Mapping[int, float],
        stop_ids: Set[int],
        *,
        seen: Ids,
        answer: Ids,
        upcoming: Sequence[int],
    ) -> None:
        """`seen` are all the final tokens, and `answer` those of them that the model wrote.

        Only the `upcoming` tokens can be added later.
        """
        self._settings = settings
        counts_answer = bool(settings.presence_penalty or settings.frequency_penalty)
        counts_seen = settings.repetition_penalty != 1
        self._counts_any = counts_answer or counts_seen
        seen = np.unique(seen) if counts_seen else seen[:0]
        answer = answer if counts_answer else answer[:0]
        upcoming = upcoming if self._counts_any else []
        banned = list(stop_ids) if settings.min_tokens else []

        # Each of the arrays below has one entry for each of these ids.
        all_ids = np.concatenate([list(logit_bias), seen, answer, upcoming, banned])
        self._token_ids = np.unique(all_ids).astype(np.int32)
        size, entries_of = len(self._token_ids), self._token_ids.searchsorted
        self._biases = np.zeros(size, np.float32)
        self._biases[entries_of(list(logit_bias))] = list(logit_bias.values())
        self._is_seen = np.zeros(size, np.bool_)
        self._is_seen[entries_of(seen)] = True
        self._counts = np.bincount(entries_of(answer), minlength=size).astype(np.float32)
        self._stop_entries = entries_of(banned)

    def add(self, token_id: int) -> None:
        """The answer has one more token."""
        if self._counts_any:
            entry = self._token_ids.searchsorted(token_id)
            self._is_seen[entry] = True
            self._counts[entry] += 1

    def adjustments(self, may_stop: bool) -> HostAdjustments | None:
        """None means that the request never has any, so that all its rows go the same way."""
        settings = self._settings
        if not (self._counts_any or len(self._token_ids)):
            return None
        divisors = np.where(self._is_seen, np.float32(settings.repetition_penalty), np.float32(1))
        penalties = self._counts * np.float32(settings.frequency_penalty)
        penalties += (self._counts > 0) * np.float32(settings.presence_penalty)
        if not may_stop:
            penalties[self._stop_entries] = -RULED_OUT
        return Adjustments(self._token_ids, self._biases, divisors, penalties)
