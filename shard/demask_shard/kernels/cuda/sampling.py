"""One pass over stored logits gives each row's normalisers, greedy token and sampled token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from demask_shard.kernels import batch, noise
from demask_shard.kernels.batch import RowBatch
from demask_shard.kernels.cuda.summaries import SUMMARY_WIDTH, best, logsumexp, merge_summaries, store_summary

IDS_PER_PROGRAM = 2048
LARGEST_BELOW_ONE = tl.constexpr(noise.LARGEST_BELOW_ONE)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def summarize_logits(logits: Tensor, rows: RowBatch, first_id: int, mask_id: int) -> Tensor:
    count, width = logits.shape
    chunk = min(IDS_PER_PROGRAM, triton.next_power_of_2(width))
    parts = logits.new_empty(count, triton.cdiv(width, chunk), batch.SUMMARY_WIDTH)
    _summarize[(parts.shape[1], count)](
        logits, rows.temperatures, rows.noise_keys, rows.bias_spans, rows.biases, parts, first_id, mask_id,
        WIDTH=width, CHUNK=chunk,
    )  # fmt: skip
    return merge_summaries(parts)


@triton.jit
def _summarize(
    logits: tl.tensor, temperatures: tl.tensor, noise_keys: tl.tensor, bias_spans: tl.tensor, biases: tl.tensor,
    parts: tl.tensor, first_id: int, mask_id: int, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    part, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    column = part * CHUNK + tl.arange(0, CHUNK)
    token_id = first_id + column
    logit = tl.load(logits + row * WIDTH + column, column < WIDTH, -float("inf"))
    log_norm = logsumexp(logit)
    greedy_logit, greedy_id = best(tl.where(token_id == mask_id, -float("inf"), logit), token_id)

    biased_log_norm, candidate_id, best_score, candidate_logit = log_norm, greedy_id, greedy_logit, greedy_logit
    first_bias, bias_count = tl.load(bias_spans + 2 * row), tl.load(bias_spans + 2 * row + 1)
    temperature = tl.load(temperatures + row)
    if bias_count > 0:
        for entry in range(first_bias, first_bias + bias_count):
            biased_id = tl.load(biases + 2 * entry).to(tl.int32)
            logit += tl.where(token_id == biased_id, tl.load(biases + 2 * entry + 1), 0.0)
        biased_log_norm = logsumexp(logit)
    if (bias_count > 0) | (temperature > 0):
        score = tl.where(token_id == mask_id, -float("inf"), logit)
        if temperature > 0:
            score += temperature * _gumbel(noise_keys + 2 * row, token_id)
        best_score, candidate_id = best(score, token_id)
        candidate_logit = tl.sum(tl.where(token_id == candidate_id, logit, 0.0))

    summary = parts + (row * tl.num_programs(0) + part) * SUMMARY_WIDTH
    columns = (log_norm, greedy_id, greedy_logit, biased_log_norm, candidate_id, best_score, candidate_logit)
    store_summary(summary, columns, None)


@triton.jit
def _gumbel(key: tl.tensor, token_id: tl.tensor) -> tl.tensor:
    """The draws of `noise.gumbel`."""
    bits = _scramble(token_id.to(tl.uint32) ^ tl.load(key).to(tl.uint32, bitcast=True))
    bits = _scramble(bits + tl.load(key + 1).to(tl.uint32, bitcast=True))
    tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, LARGEST_BELOW_ONE)
    # -log(1 - tail), by its series where the subtraction would lose the tail's digits.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail / 4)))
    return -_log(tl.where(tail < 2.0**-5, series, -_log(1 - tail)))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """The hardware's, which is good to about 1e-6. Exact logarithms would be most of the cost of sampling."""
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)
