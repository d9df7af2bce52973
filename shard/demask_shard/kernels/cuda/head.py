"""The head and its reduction in one kernel: logits become a few numbers per row while they are still in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from demask_shard.kernels import batch, noise
from demask_shard.kernels.batch import RowBatch
from demask_shard.kernels.cuda.tiles import Tile, stages_that_fit

SUMMARY_WIDTH = tl.constexpr(batch.SUMMARY_WIDTH)
LARGEST_BELOW_ONE = tl.constexpr(noise.LARGEST_BELOW_ONE)
SMALL_TILE, LARGE_TILE, FLOAT32_TILE = Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4), Tile(16, 128, 16, 4, 1)


def summarize_head(
    states: Tensor, head: Tensor, rows: RowBatch, first_id: int, mask_id: int, logits: Tensor | None
) -> Tensor:
    (count, width), ids = states.shape, len(head)
    tile = FLOAT32_TILE if head.dtype == torch.float32 else SMALL_TILE if count <= SMALL_TILE.tokens else LARGE_TILE
    stages = stages_that_fit(tile.stages, (tile.tokens + tile.outputs) * tile.inputs * head.itemsize, head.device)
    parts = states.new_empty(count, triton.cdiv(ids, tile.outputs), batch.SUMMARY_WIDTH, dtype=torch.float32)
    _summarize_head[(triton.cdiv(count, tile.tokens), parts.shape[1])](
        TensorDescriptor.from_tensor(states, [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(head, [tile.outputs, tile.inputs]),
        rows.temperatures, rows.noise_keys, rows.bias_spans, rows.biases, parts, logits, count, first_id, mask_id,
        WIDTH=width, IDS=ids, ROW_TILE=tile.tokens, ID_TILE=tile.outputs, INPUT_TILE=tile.inputs,
        num_warps=tile.warps, num_stages=stages,
    )  # fmt: skip
    return merge_summaries(parts)


@triton.jit(do_not_specialize=["count"])
def _summarize_head(
    states: tl.tensor_descriptor, head: tl.tensor_descriptor, temperatures: tl.tensor, noise_keys: tl.tensor,
    bias_spans: tl.tensor, biases: tl.tensor, parts: tl.tensor, logits: tl.tensor,
    count: int, first_id: int, mask_id: int,
    WIDTH: tl.constexpr, IDS: tl.constexpr, ROW_TILE: tl.constexpr, ID_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    first_row, part = tl.program_id(0) * ROW_TILE, tl.program_id(1)
    row, column = first_row + tl.arange(0, ROW_TILE), part * ID_TILE + tl.arange(0, ID_TILE)[None, :]
    real, token_id = row < count, first_id + column
    temperature = tl.load(temperatures + row, real, 0.0)
    bias_count = tl.load(bias_spans + 2 * row + 1, real, 0)
    most_biases, sampled = tl.max(bias_count), tl.max(temperature) > 0

    logit = tl.zeros([ROW_TILE, ID_TILE], tl.float32)
    for start in range(0, WIDTH, INPUT_TILE):
        weight = head.load([part * ID_TILE, start])
        logit = tl.dot(states.load([first_row, start]), weight.T, logit, input_precision="ieee")
    if logits is not None:
        tl.store(logits + row.to(tl.int64)[:, None] * IDS + column, logit, real[:, None] & (column < IDS))
    if IDS % ID_TILE != 0:
        logit = tl.where(column < IDS, logit, -1e30)  # not -inf, a whole run of which would add up to NaN

    log_norm = _logsumexp(logit)
    greedy_logit, greedy_id = _best(tl.where(token_id == mask_id, -float("inf"), logit), token_id)
    biased_log_norm, best_score, candidate_id, candidate_logit = log_norm, greedy_logit, greedy_id, greedy_logit
    if (most_biases > 0) | sampled:
        entries = biases + 2 * tl.load(bias_spans + 2 * row, real, 0)
        draws = (temperature, tl.load(noise_keys + 2 * row, real, 0), tl.load(noise_keys + 2 * row + 1, real, 0))
        biased_log_norm, best_score, candidate_id, candidate_logit = _draw(
            logit, first_id + part * ID_TILE, mask_id, (entries, bias_count, most_biases), draws
        )

    summary = parts + (row * tl.num_programs(1) + part) * SUMMARY_WIDTH
    tl.store(summary, log_norm, real)
    tl.store(summary + 1, greedy_id.to(tl.float32), real)
    tl.store(summary + 2, greedy_logit, real)
    tl.store(summary + 3, biased_log_norm, real)
    tl.store(summary + 4, candidate_id.to(tl.float32), real)
    tl.store(summary + 5, best_score, real)
    tl.store(summary + 6, candidate_logit, real)


@triton.jit
def _draw(
    logit: tl.tensor, first_id: tl.tensor, mask_id: int, biases: tl.tuple, draws: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's normaliser after its biases, and its candidate's score, id and biased logit."""
    half: tl.constexpr = logit.shape[1] // 2
    if half >= 64:  # a whole tile's scores would not fit in the registers beside its logits
        left, right = logit.reshape(logit.shape[0], 2, half).permute(0, 2, 1).split()
        norm, score, candidate, its_logit = _draw(left, first_id, mask_id, biases, draws)
        right_norm, right_score, right_candidate, right_logit = _draw(right, first_id + half, mask_id, biases, draws)
        norm = tl.maximum(norm, right_norm) + tl.log(1 + tl.exp(-tl.abs(norm - right_norm)))
        candidate = tl.where(right_score > score, right_candidate, candidate)
        its_logit = tl.where(right_score > score, right_logit, its_logit)
        score = tl.maximum(score, right_score)
    else:
        token_id = first_id + tl.arange(0, 2 * half)[None, :]
        entries, bias_count, most_biases = biases
        for entry in range(most_biases):
            biased_id = tl.load(entries + 2 * entry, entry < bias_count, -1.0).to(tl.int32)
            amount = tl.load(entries + 2 * entry + 1, entry < bias_count, 0.0)
            logit += tl.where(token_id == biased_id[:, None], amount[:, None], 0.0)
        norm = _logsumexp(logit)
        temperature, low_key, high_key = draws
        scores = logit + temperature[:, None] * _gumbel(low_key[:, None], high_key[:, None], token_id)
        score, candidate = _best(tl.where(token_id == mask_id, -float("inf"), scores), token_id)
        its_logit = tl.sum(tl.where(token_id == candidate[:, None], logit, 0.0), 1)
    return norm, score, candidate, its_logit


def merge_summaries(parts: Tensor) -> Tensor:
    count, num_parts, width = parts.shape
    merged = parts.new_empty(count, width)
    _merge[(count,)](parts, merged, PARTS=num_parts, PADDED_PARTS=triton.next_power_of_2(num_parts))
    return merged


@triton.jit
def _merge(parts: tl.tensor, merged: tl.tensor, PARTS: tl.constexpr, PADDED_PARTS: tl.constexpr) -> None:
    part = tl.arange(0, PADDED_PARTS)
    row = parts + tl.program_id(0) * PARTS * SUMMARY_WIDTH
    each, real = row + part * SUMMARY_WIDTH, part < PARTS
    _, greedy_part = _best(tl.load(each + 2, real, -float("inf")), part)
    _, candidate_part = _best(tl.load(each + 5, real, -float("inf")), part)

    column = tl.arange(0, 8)
    winner = tl.minimum(tl.where(column < 3, greedy_part, candidate_part), PARTS - 1)
    summary = tl.load(row + winner * SUMMARY_WIDTH + column, column < SUMMARY_WIDTH)
    summary = tl.where(column == 0, _logsumexp(tl.load(each, real, -float("inf"))), summary)
    summary = tl.where(column == 3, _logsumexp(tl.load(each + 3, real, -float("inf"))), summary)
    tl.store(merged + tl.program_id(0) * SUMMARY_WIDTH + column, summary, column < SUMMARY_WIDTH)


@triton.jit
def _logsumexp(x: tl.tensor) -> tl.tensor:
    peak = tl.max(x, -1)
    return peak + tl.log(tl.sum(tl.exp(x - tl.expand_dims(peak, -1)), -1))


@triton.jit
def _best(scores: tl.tensor, labels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Along the last axis, the largest score and the lowest label that has it."""
    peak = tl.max(scores, -1)
    return peak, tl.min(tl.where(scores == tl.expand_dims(peak, -1), labels, 1 << 24), -1)


@triton.jit
def _gumbel(low_key: tl.tensor, high_key: tl.tensor, token_id: tl.tensor) -> tl.tensor:
    """The draws of `noise.gumbel`."""
    bits = _scramble(token_id.to(tl.uint32) ^ low_key.to(tl.uint32, bitcast=True))
    bits = _scramble(bits + high_key.to(tl.uint32, bitcast=True))
    tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, LARGEST_BELOW_ONE)
    # -log(1 - tail), by its series where the subtraction would lose the tail's digits.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail / 4)))
    return -tl.log(tl.where(tail < 2.0**-5, series, -tl.log(1 - tail)))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
