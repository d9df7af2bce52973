"""One pass over stored logits gives each row's normalisers, greedy token and sampled token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from demask_shard.kernels.cuda.summaries import (
    SUMMARY_WIDTH,
    best,
    logsumexp,
    merge_summaries,
    store_summary,
)
from demask_shard.step import noise
from demask_shard.step.rows import Rows

VOCAB_SLICE = 2048  # token ids per program
WARPS = 4
LARGEST_BELOW_ONE = tl.constexpr(noise.LARGEST_BELOW_ONE)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def summarize_logits(logits: Tensor, rows: Rows[Tensor], first_id: int, mask_id: int) -> Tensor:
    count, ids = logits.shape
    slice_ids = min(VOCAB_SLICE, triton.next_power_of_2(ids))
    slice_count = triton.cdiv(ids, slice_ids)
    slices = logits.new_empty(count, slice_count, SUMMARY_WIDTH.value)
    _summarize_slice[(slice_count, count)](
        logits, rows.temperatures, rows.noise_keys, rows.bias_ids, rows.bias_amounts, slices,
        rows.bias_ids.shape[1], first_id, mask_id, IDS=ids, SLICE_IDS=slice_ids, num_warps=WARPS,
    )  # fmt: skip
    return merge_summaries(slices)


# The rows' columns are views that begin anywhere, and no alignment of theirs may cause a
# compilation.
@triton.jit(
    do_not_specialize=["temperatures", "noise_keys", "bias_ids", "bias_amounts", "bias_width"]
)
def _summarize_slice(
    logits: tl.tensor, temperatures: tl.tensor, noise_keys: tl.tensor, bias_ids: tl.tensor,
    bias_amounts: tl.tensor, slices: tl.tensor, bias_width: int, first_id: int, mask_id: int,
    IDS: tl.constexpr, SLICE_IDS: tl.constexpr,
) -> None:  # fmt: skip
    vocab_slice = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    column = vocab_slice * SLICE_IDS + tl.arange(0, SLICE_IDS)
    token_id = first_id + column
    row_logits = logits + row * IDS
    logit = tl.load(row_logits + column, column < IDS, -float("inf"))
    row_bias_ids = bias_ids + row * bias_width
    slice_start = first_id + vocab_slice * SLICE_IDS
    has_bias = _any_in_range(row_bias_ids, bias_width, slice_start, slice_start + SLICE_IDS)
    log_norm = logsumexp(logit)
    greedy_logit, greedy_id = best(tl.where(token_id == mask_id, -float("inf"), logit), token_id)

    biased = logit
    biased_log_norm = log_norm
    if has_bias:
        for entry in range(bias_width):
            biased_id = tl.load(row_bias_ids + entry)
            amount = tl.load(bias_amounts + row * bias_width + entry)
            biased += tl.where(token_id == biased_id, amount, 0.0)
        biased_log_norm = logsumexp(biased)

    greedy_score, candidate_id = greedy_logit, greedy_id
    candidate_logit = greedy_logit
    candidate_biased_logit = greedy_logit
    candidate_score = greedy_logit
    temperature = tl.load(temperatures + row)
    if has_bias | (temperature > 0):
        score = tl.where(token_id == mask_id, -float("inf"), biased)
        if temperature > 0:
            score += temperature * gumbel(noise_keys + 2 * row, token_id)
        greedy_score = tl.sum(tl.where(token_id == greedy_id, score, 0.0))
        candidate_score, candidate_id = best(score, token_id)
        candidate_logit = tl.load(row_logits + tl.minimum(candidate_id - first_id, IDS - 1))
        candidate_biased_logit = candidate_logit
        if has_bias:
            candidate_biased_logit = tl.sum(tl.where(token_id == candidate_id, biased, 0.0))

    store_summary(
        slices + (row * tl.num_programs(0) + vocab_slice) * SUMMARY_WIDTH,
        (log_norm, greedy_id, greedy_logit, greedy_score),
        (biased_log_norm, candidate_id, candidate_logit, candidate_biased_logit, candidate_score),
    )


@triton.jit
def _any_in_range(token_ids: tl.tensor, count: int, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Few slices hold one of a row's biased ids, and this lets the others skip that work."""
    hits = tl.zeros([32], tl.int32)
    for first in range(0, count, 32):
        entry = first + tl.arange(0, 32)
        token_id = tl.load(token_ids + entry, entry < count, -1)
        hits += ((token_id >= start) & (token_id < end)).to(tl.int32)
    return tl.sum(hits) > 0


@triton.jit
def gumbel(key: tl.tensor, token_id: tl.tensor) -> tl.tensor:
    """The draws of `noise.gumbel`."""
    bits = _scramble(token_id.to(tl.uint32) ^ tl.load(key).to(tl.uint32, bitcast=True))
    bits = _scramble(bits + tl.load(key + 1).to(tl.uint32, bitcast=True))
    tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, LARGEST_BELOW_ONE)
    # This is -log(1 - tail), by its series where the subtraction would lose the tail's digits.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail / 4)))
    return -_log(tl.where(tail < 2.0**-5, series, -_log(1 - tail)))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """The hardware's logarithm, good to about 1e-6.

    An exact one would be most of sampling's cost.
    """
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)
