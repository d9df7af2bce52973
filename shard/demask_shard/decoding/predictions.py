"""What rules read of the sampler's summaries."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.controls import CANDIDATE_SHIFT, GREEDY_SHIFT
from demask_shard.step.rows import SUMMARY_WIDTH, Summaries, Summary

Floats = NDArray[np.float64]
Ids = NDArray[np.int32]


class Predictions(NamedTuple):
    """The model's view of some positions. The first three arrays are [N, B] for N blocks."""

    candidate: Ids
    # This is the candidate's probability after the row's biases, without noise or temperature.
    confidence: Floats
    logprob: Floats  # the candidate's log-probability before any bias or penalty
    # `summary` reads these two: the summaries of all rows, and which row each position has.
    summaries: Summaries
    row_of_position: NDArray[np.intp]

    @classmethod
    def gather(cls, summaries: Summaries, row_of_position: NDArray[np.intp]) -> Self:
        row: Summary[NDArray[np.float32]] = Summary._make(summaries.T[:SUMMARY_WIDTH])
        log_confidence = np.subtract(
            row.candidate_biased_logit, row.biased_log_norm, dtype=np.float64
        )
        logprob = np.subtract(row.candidate_logit, row.log_norm, dtype=np.float64)
        if summaries.shape[1] > SUMMARY_WIDTH:
            logprob += summaries[:, SUMMARY_WIDTH + CANDIDATE_SHIFT]
        return cls(
            candidate=row.candidate_id.astype(np.int32).take(row_of_position),
            confidence=np.exp(log_confidence).take(row_of_position),
            logprob=logprob.take(row_of_position),
            summaries=summaries,
            row_of_position=row_of_position,
        )

    def summary(self) -> Summary[Floats]:
        """All of the sampler's outputs, for the rules that need more."""
        columns = self.summaries.T[:SUMMARY_WIDTH].astype(np.float64)
        return Summary._make(columns.take(self.row_of_position, axis=1))

    def detail(self, column: int | slice) -> Floats:
        """One or more of the columns that follow the summary. Several add a last axis."""
        details = self.summaries[:, SUMMARY_WIDTH:]
        return details[:, column].astype(np.float64).take(self.row_of_position, axis=0)

    def greedy_shift(self) -> Floats | float:
        """What makes the greedy token's log-probability in the summary the model's own."""
        if self.summaries.shape[1] == SUMMARY_WIDTH:
            return 0.0
        return self.detail(GREEDY_SHIFT)
