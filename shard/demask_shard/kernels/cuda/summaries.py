"""The pieces from which kernels build summaries, and the merging of summaries.

Each of the merged summaries covers one vocabulary slice.
"""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.step import rows

SUMMARY_WIDTH = tl.constexpr(rows.SUMMARY_WIDTH)
LOG_NORM = tl.constexpr(rows.COLUMN.log_norm)
GREEDY_LOGIT = tl.constexpr(rows.COLUMN.greedy_logit)
BIASED_LOG_NORM = tl.constexpr(rows.COLUMN.biased_log_norm)
CANDIDATE_SCORE = tl.constexpr(rows.COLUMN.candidate_score)


def merge_summaries(slices: Tensor) -> Tensor:
    row_count, slice_count, width = slices.shape
    merged = slices.new_empty(row_count, width)
    _merge_summaries[(row_count,)](
        slices, merged, SLICES=slice_count, PADDED_SLICES=triton.next_power_of_2(slice_count),
        PADDED_WIDTH=triton.next_power_of_2(width), launch_pdl=USE_PDL,
    )  # fmt: skip
    return merged


@triton.jit
def _merge_summaries(
    slices: tl.tensor,
    merged: tl.tensor,
    SLICES: tl.constexpr,
    PADDED_SLICES: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    await_inputs()
    row = slices + tl.program_id(0) * SLICES * SUMMARY_WIDTH
    vocab_slice = tl.arange(0, PADDED_SLICES)
    each = row + vocab_slice * SUMMARY_WIDTH
    real = vocab_slice < SLICES
    log_norm = logsumexp(tl.load(each + LOG_NORM, real, -float("inf")))
    biased_log_norm = logsumexp(tl.load(each + BIASED_LOG_NORM, real, -float("inf")))
    _, greedy_slice = best(tl.load(each + GREEDY_LOGIT, real, -float("inf")), vocab_slice)
    _, candidate_slice = best(tl.load(each + CANDIDATE_SCORE, real, -float("inf")), vocab_slice)

    # The raw logits' columns come first, and the candidate's follow.
    # A row of NaN has no best slice.
    column = tl.arange(0, PADDED_WIDTH)
    best_slice = tl.where(column < BIASED_LOG_NORM, greedy_slice, candidate_slice)
    source = tl.minimum(best_slice, SLICES - 1)
    summary = tl.load(row + source * SUMMARY_WIDTH + column, column < SUMMARY_WIDTH)
    summary = tl.where(column == LOG_NORM, log_norm, summary)
    summary = tl.where(column == BIASED_LOG_NORM, biased_log_norm, summary)
    tl.store(merged + tl.program_id(0) * SUMMARY_WIDTH + column, summary, column < SUMMARY_WIDTH)


@triton.jit
def store_summary(summary: tl.tensor, raw_columns: tl.tuple, candidate_columns: tl.tuple) -> None:
    """Stores one row's columns, in the order of `Summary`."""
    for column in tl.static_range(BIASED_LOG_NORM):
        tl.store(summary + column, raw_columns[column].to(tl.float32))
    for column in tl.static_range(SUMMARY_WIDTH - BIASED_LOG_NORM):
        tl.store(summary + BIASED_LOG_NORM + column, candidate_columns[column].to(tl.float32))


@triton.jit
def logsumexp(x: tl.tensor) -> tl.tensor:
    peak = tl.max(x, -1)
    return peak + tl.log(tl.sum(tl.exp(x - tl.expand_dims(peak, -1)), -1))


@triton.jit
def best(scores: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Along the last axis, the largest score and the lowest label that has it."""
    peak = tl.max(scores, -1)
    return peak, tl.min(tl.where(scores == tl.expand_dims(peak, -1), labels, 1 << 24), -1)
