"""Summaries of ranges of token ids: the pieces that build them, and their merging."""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels import batch
from demask_shard.kernels.cuda.chaining import CHAINED, await_inputs

SUMMARY_WIDTH = tl.constexpr(batch.SUMMARY_WIDTH)
GREEDY_LOGIT, BIASED_LOG_NORM, CANDIDATE_SCORE = (
    tl.constexpr(batch.Summary._fields.index(name)) for name in ("greedy_logit", "biased_log_norm", "candidate_score")
)


def merge_summaries(parts: Tensor) -> Tensor:
    count, num_parts, width = parts.shape
    merged = parts.new_empty(count, width)
    _merge[(count,)](parts, merged, PARTS=num_parts, PADDED_PARTS=triton.next_power_of_2(num_parts), launch_pdl=CHAINED)
    return merged


@triton.jit
def _merge(parts: tl.tensor, merged: tl.tensor, PARTS: tl.constexpr, PADDED_PARTS: tl.constexpr) -> None:
    await_inputs()
    part = tl.arange(0, PADDED_PARTS)
    row = parts + tl.program_id(0) * PARTS * SUMMARY_WIDTH
    each, real = row + part * SUMMARY_WIDTH, part < PARTS
    _, greedy_part = best(tl.load(each + GREEDY_LOGIT, real, -float("inf")), part)
    _, candidate_part = best(tl.load(each + CANDIDATE_SCORE, real, -float("inf")), part)

    column = tl.arange(0, 8)
    winner = tl.minimum(tl.where(column < BIASED_LOG_NORM, greedy_part, candidate_part), PARTS - 1)
    summary = tl.load(row + winner * SUMMARY_WIDTH + column, column < SUMMARY_WIDTH)
    summary = tl.where(column == 0, logsumexp(tl.load(each, real, -float("inf"))), summary)
    summary = tl.where(
        column == BIASED_LOG_NORM, logsumexp(tl.load(each + BIASED_LOG_NORM, real, -float("inf"))), summary
    )
    tl.store(merged + tl.program_id(0) * SUMMARY_WIDTH + column, summary, column < SUMMARY_WIDTH)


@triton.jit
def store_summary(summary: tl.tensor, columns: tl.tuple, wanted: tl.tensor) -> None:
    for column in tl.static_range(SUMMARY_WIDTH):
        tl.store(summary + column, columns[column].to(tl.float32), wanted)


@triton.jit
def logsumexp(x: tl.tensor) -> tl.tensor:
    peak = tl.max(x, -1)
    return peak + tl.log(tl.sum(tl.exp(x - tl.expand_dims(peak, -1)), -1))


@triton.jit
def best(scores: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Along the last axis, the largest score and the lowest label that has it."""
    peak = tl.max(scores, -1)
    return peak, tl.min(tl.where(scores == tl.expand_dims(peak, -1), labels, 1 << 24), -1)
