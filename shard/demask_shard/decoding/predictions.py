"""What rules read of the sampler's summaries."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from demask_shard.step.rows import Summaries, Summary

Floats = NDArray[np.float64]
Ids = NDArray[np.int32]


class Predictions(NamedTuple):
    """The model's view of some positions. Every array has the same shape, such as [N, B] for N blocks."""

    candidate: Ids
    confidence: Floats  # the candidate's probability after the row's biases, without noise or temperature
    logprob: Floats  # the candidate's log-probability before the biases
    summary: Summary[Floats]  # all of the sampler's outputs, for the rules that need more

    @classmethod
    def from_summaries(cls, summaries: Summaries) -> Self:
        """Takes [..., SUMMARY_WIDTH] summaries."""
        columns = summaries.transpose(-1, *range(summaries.ndim - 1)).astype(np.float64, order="C")
        summary: Summary[Floats] = Summary._make(columns)
        return cls(
            candidate=summary.candidate_id.astype(np.int32),
            confidence=np.exp(summary.candidate_biased_logit - summary.biased_log_norm),
            logprob=summary.candidate_logit - summary.log_norm,
            summary=summary,
        )
