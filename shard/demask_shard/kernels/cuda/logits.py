"""Changes to stored logits. They are too many for any cache, so each change takes one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.tempering import Tempering
from demask_shard.step import controls

RULED_OUT = tl.constexpr(controls.RULED_OUT)
VOCAB_TILE = 2048


def cap_logits(logits: Tensor, cap: float) -> None:
    _cap_logits[_grid(logits)](logits, cap, IDS=logits.shape[1], TILE=VOCAB_TILE)


def probabilities(
    logits: Tensor, tempering: Tempering | None, log_norms: Tensor, dtype: torch.dtype
) -> Tensor:
    results = torch.empty_like(logits, dtype=dtype)
    peaks, temperatures = tempering or (None, None)
    _exp_logits[_grid(logits)](
        logits, peaks, temperatures, log_norms.contiguous(), results,
        IDS=logits.shape[1], TILE=VOCAB_TILE,
    )  # fmt: skip
    return results


def _grid(logits: Tensor) -> tuple[int, int]:
    rows, ids = logits.shape
    return triton.cdiv(ids, VOCAB_TILE), rows


@triton.jit
def _cap_logits(logits: tl.tensor, cap: float, IDS: tl.constexpr, TILE: tl.constexpr) -> None:
    at, inside = _locate_tile(IDS, TILE)
    # This is tanh, which Triton's interpreter lacks.
    tanh = 2 * tl.sigmoid(2 * tl.load(logits + at, inside, 0.0) / cap) - 1
    tl.store(logits + at, cap * tanh, inside)


# These arguments are slices of any alignment, which must not cause another compilation.
@triton.jit(do_not_specialize_on_alignment=["peaks", "temperatures", "log_norms"])
def _exp_logits(
    logits: tl.tensor, peaks: tl.tensor, temperatures: tl.tensor, log_norms: tl.tensor,
    results: tl.tensor, IDS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _locate_tile(IDS, TILE)
    row = tl.program_id(1)
    logit = temper(tl.load(logits + at, inside, 0.0), peaks, temperatures, row)
    tl.store(results + at, tl.exp(logit - tl.load(log_norms + row)), inside)


@triton.jit
def temper(
    logit: tl.tensor, peaks: tl.tensor, temperatures: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """Applies a `Tempering` to some of a row's logits. Without one, `temperatures` is None."""
    if temperatures is not None:
        logit = (logit - tl.load(peaks + row)) / tl.load(temperatures + row)
        logit = tl.where(logit < RULED_OUT, RULED_OUT, logit)
    return logit


@triton.jit
def _locate_tile(IDS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's logits, and which of them lie inside its row."""
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    return tl.program_id(1).to(tl.int64) * IDS + column, column < IDS
