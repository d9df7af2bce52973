"""What a request gets back from a forward."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demask_shard.kernels.batch import Summary

Summaries = NDArray[np.float32]  # [rows, SUMMARY_WIDTH]


@dataclass(slots=True)
class Predictions:
    """The model's view of a segment's rows, by position. The device waits while rules run, so there is no row object.

    Confidences come from the whole vocabulary, without noise or temperature.
    """

    token: dict[int, int]  # the candidate
    confidence: dict[int, float]  # its probability, after the row's biases
    logprob: dict[int, float]  # its raw log-probability, plus its bias
    summaries: Summaries

    def favourites(self, positions: Iterable[int]) -> dict[int, tuple[int, float]]:
        """The most probable token of the raw logits, and its probability."""
        rows = dict(zip(self.token, self.summaries[:, :3].tolist(), strict=True))
        return {p: (int(rows[p][1]), math.exp(rows[p][2] - rows[p][0])) for p in positions}

    def in_full(self) -> dict[int, Summary]:
        return dict(zip(self.token, map(Summary._make, self.summaries.tolist()), strict=True))


def read_predictions(arrivals: Iterable[Summaries], rows: Iterable[Sequence[int]]) -> Iterator[Predictions | None]:
    """Yields for each segment's rows as soon as they have arrived; None if they hold NaN or infinity.

    Each arrival holds all of the step's summaries so far.
    """
    tokens: list[int] = []
    confidences: list[float] = []
    logprobs: list[float] = []
    arrivals, summaries, all_finite, end = iter(arrivals), np.empty((0, len(Summary._fields)), np.float32), True, 0
    for positions in rows:
        own = slice(end, end := end + len(positions))
        while len(summaries) < end:
            summaries = next(arrivals)
            new = summaries[len(tokens) :].astype(np.float64)
            if not np.isfinite(new).all():
                all_finite, new = False, np.where(np.isfinite(new).all(1, keepdims=True), new, 0)
            log_norm, _, _, biased_log_norm, candidate_id, _, candidate_logit = new.T
            tokens += candidate_id.astype(np.int32).tolist()
            confidences += np.exp(candidate_logit - biased_log_norm).tolist()
            logprobs += (candidate_logit - log_norm).tolist()

        if all_finite or np.isfinite(summaries[own]).all():
            yield Predictions(
                dict(zip(positions, tokens[own], strict=True)),
                dict(zip(positions, confidences[own], strict=True)),
                dict(zip(positions, logprobs[own], strict=True)),
                summaries[own],
            )
        else:
            yield None
