"""Penalties, and cut-offs without a sort.

A candidate is the token with the best noisy score. If the cut-offs keep that token, it is also the
best of those that they keep, and the row is done. If not, all that they keep have higher logits, so
the candidate is drawn again among those, with the same noise.
"""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.sampling import gumbel
from demask_shard.kernels.cuda.summaries import CANDIDATE_SCORE, SUMMARY_WIDTH, best
from demask_shard.step import controls
from demask_shard.step.controls import Adjustments
from demask_shard.step.rows import COLUMN, Rows

ENTRY_TILE = 256
VOCAB_TILE = 4096
WARPS = 8
ALL_TOKENS = tl.constexpr(controls.ALL_TOKENS)
CANDIDATE_ID = tl.constexpr(COLUMN.candidate_id)
CANDIDATE_BIASED_LOGIT = tl.constexpr(COLUMN.candidate_biased_logit)
INFINITY_BITS = tl.constexpr(0x7F800000)


def adjust_logits(
    logits: Tensor, spans: Tensor, adjustments: Adjustments[Tensor], first_id: int
) -> None:
    count, ids = logits.shape
    _adjust_row[(count,)](logits, spans, *adjustments, first_id, IDS=ids, TILE=ENTRY_TILE)


def cut_candidates(
    summaries: Tensor, biased: Tensor, rows: Rows[Tensor], cut_offs: Tensor, mask_id: int
) -> None:
    count, ids = biased.shape
    _cut_row[(count,)](
        summaries, biased, rows.temperatures, rows.noise_keys, cut_offs, mask_id,
        IDS=ids, TILE=min(VOCAB_TILE, triton.next_power_of_2(ids)), num_warps=WARPS,
    )  # fmt: skip


# The rows' columns are views that begin anywhere, and no alignment may cause a compilation.
@triton.jit(do_not_specialize=["spans"])
def _adjust_row(
    logits: tl.tensor, spans: tl.tensor, token_ids: tl.tensor, biases: tl.tensor,
    divisors: tl.tensor, penalties: tl.tensor, first_id: int,
    IDS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first = tl.load(spans + 2 * row)
    end = tl.load(spans + 2 * row + 1)
    while first < end:
        entry = first + tl.arange(0, TILE)
        column = tl.load(token_ids + entry, entry < end, -1) - first_id
        is_here = (column >= 0) & (column < IDS)
        place = logits + row * IDS + column
        biased = tl.load(place, is_here, 0.0) + tl.load(biases + entry, is_here, 0.0)
        divisor = tl.load(divisors + entry, is_here, 1.0)
        scaled = tl.where(biased < 0, biased * divisor, biased / divisor)
        tl.store(place, scaled - tl.load(penalties + entry, is_here, 0.0), is_here)
        first += TILE


@triton.jit(do_not_specialize=["temperatures", "noise_keys", "cut_offs"])
def _cut_row(
    summaries: tl.tensor, logits: tl.tensor, temperatures: tl.tensor, noise_keys: tl.tensor,
    cut_offs: tl.tensor, mask_id: int, IDS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    summary = summaries + row * SUMMARY_WIDTH
    logits += row * IDS
    temperature = tl.load(temperatures + row)
    top_k = tl.load(cut_offs + 3 * row).to(tl.int32)
    top_p = tl.load(cut_offs + 3 * row + 1)
    min_p = tl.load(cut_offs + 3 * row + 2)

    # A token's *weight* is its probability at the temperature, over that of the likeliest token.
    peak = _peak(logits, mask_id, IDS, TILE)
    weight_limit = tl.full([], float("inf"), tl.float32)
    if top_p < 1:
        bar = tl.full([], -float("inf"), tl.float32)
        if top_k < ALL_TOKENS:
            bar = _bar_below_top_k(logits, top_k, mask_id, IDS, TILE)
        weight_limit = top_p * _weight_above(logits, bar, peak, temperature, mask_id, IDS, TILE)

    token_id = tl.load(summary + CANDIDATE_ID)
    logit = tl.load(summary + CANDIDATE_BIASED_LOGIT)
    score = tl.load(summary + CANDIDATE_SCORE)
    # Every round raises the logit, and NaN compares as false, so the loop ends.
    is_open = logit < peak
    while is_open:
        is_cut = tl.exp((logit - peak) / temperature) < min_p
        if top_k < ALL_TOKENS:
            is_cut |= _count_above(logits, logit, mask_id, IDS, TILE) >= top_k
        if top_p < 1:
            above = _weight_above(logits, logit, peak, temperature, mask_id, IDS, TILE)
            is_cut |= above >= weight_limit
        if is_cut:
            key = noise_keys + 2 * row
            score, drawn = _draw_above(logits, logit, temperature, key, mask_id, IDS, TILE)
            token_id = drawn.to(tl.float32)
            logit = tl.load(logits + drawn, drawn < IDS, float("inf"))
        is_open = is_cut & (logit < peak)

    tl.debug_barrier()  # Every warp has read the old candidate by now.
    tl.store(summary + CANDIDATE_ID, token_id)
    tl.store(summary + CANDIDATE_BIASED_LOGIT, logit)
    tl.store(summary + CANDIDATE_SCORE, score)


@triton.jit
def _load_tile(
    logits: tl.tensor, first: int, mask_id: int, IDS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    token_id = first + tl.arange(0, TILE)
    logit = tl.load(logits + token_id, token_id < IDS, -float("inf"))
    return tl.where(token_id == mask_id, -float("inf"), logit)


@triton.jit
def _peak(logits: tl.tensor, mask_id: int, IDS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    peaks = tl.full([TILE], -float("inf"), tl.float32)
    for first in range(0, IDS, TILE):
        peaks = tl.maximum(peaks, _load_tile(logits, first, mask_id, IDS, TILE))
    return tl.max(peaks)


@triton.jit
def _count_above(
    logits: tl.tensor, bar: tl.tensor, mask_id: int, IDS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros([TILE], tl.int32)
    for first in range(0, IDS, TILE):
        counts += (_load_tile(logits, first, mask_id, IDS, TILE) > bar).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _weight_above(
    logits: tl.tensor, bar: tl.tensor, peak: tl.tensor, temperature: tl.tensor, mask_id: int,
    IDS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weights = tl.zeros([TILE], tl.float32)
    for first in range(0, IDS, TILE):
        logit = _load_tile(logits, first, mask_id, IDS, TILE)
        weights += tl.where(logit > bar, tl.exp((logit - peak) / temperature), 0.0)
    return tl.sum(weights)


@triton.jit
def _draw_above(
    logits: tl.tensor, bar: tl.tensor, temperature: tl.tensor, key: tl.tensor, mask_id: int,
    IDS: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The best score among the tokens above the bar, and its token."""
    best_scores = tl.full([TILE], -float("inf"), tl.float32)
    best_ids = tl.full([TILE], IDS, tl.int32)
    for first in range(0, IDS, TILE):
        token_id = first + tl.arange(0, TILE)
        logit = _load_tile(logits, first, mask_id, IDS, TILE)
        score = logit + temperature * gumbel(key, token_id)
        is_better = (logit > bar) & (score > best_scores)
        best_scores = tl.where(is_better, score, best_scores)
        best_ids = tl.where(is_better, token_id, best_ids)
    score, token_id = best(best_scores, best_ids)
    return score, token_id


@triton.jit
def _bar_below_top_k(
    logits: tl.tensor, top_k: tl.tensor, mask_id: int, IDS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Just the top k logits, and any that tie with the last of them, lie above the result.

    It bisects the floats by their ordinals, which takes 32 rounds at most.
    """
    low = tl.full([], -INFINITY_BITS, tl.int64)
    high = tl.full([], INFINITY_BITS, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        count = _count_above(logits, _float_at(middle), mask_id, IDS, TILE)
        low = tl.where(count >= top_k, middle, low)
        high = tl.where(count <= top_k, middle, high)
    return _float_at(low)


@triton.jit
def _float_at(ordinal: tl.tensor) -> tl.tensor:
    """A float's *ordinal* is its sign times the bits of its magnitude, so it keeps their order."""
    magnitude = tl.abs(ordinal).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -magnitude, magnitude)
