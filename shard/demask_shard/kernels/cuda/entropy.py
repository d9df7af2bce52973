"""The entropy of each row's distribution, in one pass over its logits."""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.logits import temper
from demask_shard.kernels.tempering import Tempering

# A row has just one program, so only a long tile keeps enough loads in flight.
VOCAB_TILE = 16384
WARPS = 16


def entropy(logits: Tensor, tempering: Tempering | None) -> Tensor:
    count, ids = logits.shape
    results = logits.new_empty(count, 2)
    tile = min(VOCAB_TILE, triton.next_power_of_2(ids))
    peaks, temperatures = tempering or (None, None)
    _row_entropy[(count,)](
        logits, peaks, temperatures, results, IDS=ids, TILE=tile, num_warps=WARPS
    )
    return results


@triton.jit(do_not_specialize_on_alignment=["peaks", "temperatures"])
def _row_entropy(
    logits: tl.tensor, peaks: tl.tensor, temperatures: tl.tensor, results: tl.tensor,
    IDS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    # A token's depth is how far its logit lies below the peak so far, and its weight exp(-depth).
    peak = temper(tl.load(logits + row * IDS), peaks, temperatures, row)
    total = 0.0
    weighted_depth = 0.0
    for start in range(0, IDS, TILE):
        column = start + tl.arange(0, TILE)
        stored = tl.load(logits + row * IDS + column, column < IDS, 0.0)
        logit = tl.where(column < IDS, temper(stored, peaks, temperatures, row), peak)
        new_peak = tl.maximum(peak, tl.max(logit))
        depth = new_peak - logit
        weight = tl.where(column < IDS, tl.exp(-depth), 0.0)

        rise = new_peak - peak
        decay = tl.exp(-rise)
        weighted_depth = (weighted_depth + rise * total) * decay + tl.sum(weight * depth)
        total = total * decay + tl.sum(weight)
        peak = new_peak
    tl.store(results + 2 * row, peak + tl.log(total))
    tl.store(results + 2 * row + 1, tl.log(total) + weighted_depth / total)
