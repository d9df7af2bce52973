"""From a request's cut-offs, penalties and biases to the controls of its rows."""

from collections.abc import Mapping, Sequence, Set

import numpy as np
from numpy.typing import NDArray

from demask_common.settings import PENALTIES, Settings
from demask_shard.decoding.penalties import Tally
from demask_shard.decoding.predictions import Ids
from demask_shard.decoding.traits import Traits
from demask_shard.step.controls import (
    ALL_TOKENS,
    RULED_OUT,
    TOP_IDS,
    TOP_LOGPROBS,
    Controls,
    CutOffs,
    HostAdjustments,
)
from demask_shard.step.rows import SUMMARY_WIDTH

TopLogprobs = dict[int, float]  # by token id, the likeliest first


class Steering:
    """Makes one request's controls. They follow from its tokens, so it can go on anywhere."""

    def __init__(
        self,
        settings: Settings,
        traits: Traits,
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
        self._hidden_ids = {traits.mask_id, *traits.indel_ids}
        self._logit_bias = dict(logit_bias)
        if settings.rule != "indel":  # No other rule carries out these edits.
            self._logit_bias |= dict.fromkeys(traits.indel_ids, RULED_OUT)
        # Within min_tokens nothing may be deleted either, since a stop id could move there.
        self._late_ids = {*stop_ids, *traits.indel_ids[:1]}

    @property
    def is_idle(self) -> bool:
        settings = self._settings
        has_penalty = any(getattr(settings, name) != getattr(Settings, name) for name in PENALTIES)
        return not (has_penalty or self._logit_bias or self._cut_offs or self.top_logprobs)

    def controls(self, rows: slice, adjustments: HostAdjustments | None) -> Controls:
        wants_details = bool(self.top_logprobs or (self._logprobs and adjustments))
        return Controls(rows, self._cut_offs, adjustments, wants_details)

    def block_controls(
        self, tally: Tally, first_row: int, offsets: NDArray[np.intp]
    ) -> list[Controls]:
        """The controls for rows that share a tally, at these rising offsets into the answer."""
        # The rows before `split` lie within min_tokens, and may not stop.
        split = first_row + int(offsets.searchsorted(self.min_tokens))
        end_row = first_row + len(offsets)
        return [
            self.controls(slice(start, end), tally.adjustments(may_stop))
            for start, end, may_stop in ((first_row, split, False), (split, end_row, True))
            if start < end
        ]

    def tally(self, seen: Ids, answer: Ids, upcoming: Sequence[int] = ()) -> Tally:
        return Tally(
            self._settings,
            self._logit_bias,
            self._late_ids,
            seen=seen,
            answer=answer,
            upcoming=upcoming,
        )

    def top_of(self, summary: NDArray[np.float32]) -> TopLogprobs:
        """The likeliest tokens in one row's details. In a tie, the lower id comes first."""
        details = summary[SUMMARY_WIDTH:]
        pairs = zip(map(int, details[TOP_IDS]), details[TOP_LOGPROBS].tolist(), strict=True)
        ranked = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
        shown = [pair for pair in ranked if pair[0] not in self._hidden_ids]
        return dict(shown[: self.top_logprobs])


def _cut_offs_of(settings: Settings) -> CutOffs | None:
    top_k = settings.top_k if 0 < settings.top_k < ALL_TOKENS else ALL_TOKENS
    cut_offs = CutOffs(top_k, settings.top_p, settings.min_p)
    # The sampler has the temperature in float32, in which a tiny one is 0.
    is_sampled = np.float32(settings.temperature) > 0
    return cut_offs if is_sampled and cut_offs != CutOffs() else None
