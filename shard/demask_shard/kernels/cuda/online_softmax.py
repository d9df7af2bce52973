"""The arithmetic of attention: an online softmax in base 2, summed split by split.

Every attention kernel takes its steps from here, so that all of them round alike. For the same
reason, the fused products are spelled out.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from demask_shard.kernels.cuda.attention_plan import COUNT, FIRST

NO_PEAK = tl.constexpr(-1e30)  # A row may see nothing in a split, and -inf minus -inf would be NaN.


class Sums(NamedTuple):
    """What the rows of a query tile have gathered from some keys."""

    peak: tl.tensor  # [rows] the highest score
    total: tl.tensor  # [rows] the sum of the weights, which are 2^(score - peak)
    summed: tl.tensor  # [rows, channels] the weighted sum of the values


class Sight(NamedTuple):
    """The positions that the rows of a query tile may see."""

    row_begin: tl.tensor  # [rows, 1]
    row_end: tl.tensor
    # Most key tiles lie in the range that all rows see, and need no mask.
    common_begin: tl.tensor
    common_end: tl.tensor


@triton.jit
def load_sight(
    task: tl.tensor, visible_from: tl.tensor, visible_to: tl.tensor, token: tl.tensor,
    real: tl.tensor,
) -> Sight:  # fmt: skip
    first_token = tl.load(task + FIRST)
    last_token = first_token + tl.load(task + COUNT) - 1
    return Sight(
        tl.load(visible_from + token, real, 0)[:, None],
        tl.load(visible_to + token, real, 0)[:, None],
        tl.load(visible_from + last_token),
        tl.load(visible_to + first_token),
    )


@triton.jit
def hide_unseen(
    score: tl.tensor, sight: Sight, key_tile: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """`offset` counts the key tile's keys from 0."""
    keys: tl.constexpr = offset.shape[0]
    if (key_tile * keys < sight.common_begin) | ((key_tile + 1) * keys > sight.common_end):
        position = (key_tile * keys + offset)[None, :]
        score = tl.where(position >= sight.row_begin, score, -float("inf"))
        score = tl.where(position < sight.row_end, score, -float("inf"))
    return score


@triton.jit
def weigh(
    score: tl.tensor, scale: tl.tensor, peak: tl.tensor, total: tl.tensor, opens_split: tl.tensor
) -> tl.tuple:
    """Turns a key tile's scores into weights.

    Returns those, the split's new peak and total, and the factor by which its earlier sum of values
    decays. At the start of a split, `peak` must be NO_PEAK, and the earlier sums decay to nothing.
    """
    new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
    weight = tl.exp2(tl.fma(score, scale, -new_peak[:, None]))
    decay = tl.where(opens_split, 0.0, tl.exp2(peak - new_peak))
    return weight, new_peak, tl.fma(total, decay, tl.sum(weight, 1)), decay[:, None]


@triton.jit
def no_keys(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> Sums:
    return Sums(
        tl.full([ROWS], NO_PEAK, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, CHANNELS], tl.float32),
    )


@triton.jit
def merge(earlier: Sums, split: Sums) -> Sums:
    """Adds one split to those before it."""
    peak = tl.maximum(earlier.peak, split.peak)
    decay = tl.exp2(earlier.peak - peak)
    share = tl.exp2(split.peak - peak)
    total = tl.fma(split.total, share, earlier.total * decay)
    summed = tl.fma(split.summed, share[:, None], earlier.summed * decay[:, None])
    return Sums(peak, total, summed)


@triton.jit
def normalize(sums: Sums) -> tl.tensor:
    return sums.summed * (1 / tl.where(sums.total == 0, 1.0, sums.total))[:, None]
