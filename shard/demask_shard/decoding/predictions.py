"""What a request gets back from a forward."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demask_shard.kernels.batch import SUMMARY_WIDTH, Summary

Summaries = NDArray[np.float32]  # [rows, SUMMARY_WIDTH]
NO_SUMMARIES = np.empty((0, SUMMARY_WIDTH), np.float32)


@dataclass(slots=True)
class Predictions:
    """The model's view of a segment's rows, by position. The GPU waits while rules run, so there is no row object.

    Confidences come from the whole vocabulary, without noise or temperature.
    """

    token: dict[int, int]  # the candidate
    confidence: dict[int, float]  # its probability, after the row's biases
    summaries: Summaries

    def in_full(self) -> dict[int, Summary]:
        """Slow, for the few that need more than the candidate."""
        return dict(zip(self.token, map(Summary._make, self.summaries.tolist()), strict=True))


def read_predictions(arrivals: Iterable[Summaries], rows: Iterable[Sequence[int]]) -> Iterator[Predictions | None]:
    """Yields for each segment's rows as soon as they have arrived; None if they hold NaN or infinity.

    Each arrival holds all of the step's summaries so far.
    """
    tokens: list[int] = []
    confidences: list[float] = []
    arrivals, summaries, all_finite, end = iter(arrivals), NO_SUMMARIES, True, 0
    for positions in rows:
        first, end = end, end + len(positions)
        while len(tokens) < end:
            summaries = next(arrivals)
            new = summaries[len(tokens) :].astype(np.float64)
            if not np.isfinite(new).all():
                all_finite, new = False, np.where(np.isfinite(new).all(1, keepdims=True), new, 0)
            columns = Summary._make(new.T)
            tokens += np.asarray(columns.candidate_id, np.int32).tolist()
            confidences += np.exp(columns.candidate_logit - columns.biased_log_norm).tolist()

        token = dict(zip(positions, tokens[first:end], strict=True))
        confidence = dict(zip(positions, confidences[first:end], strict=True))
        predictions = Predictions(token, confidence, summaries[first:end])
        yield predictions if all_finite or np.isfinite(predictions.summaries).all() else None
