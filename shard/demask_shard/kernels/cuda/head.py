"""The head for greedy rows.

Each slice of logits becomes three numbers. A *fused* head does that while the slice is still in
registers, and any other head stores its logits first. Both give the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.products import linear_float32
from demask_shard.kernels.cuda.summaries import SUMMARY_WIDTH, best, logsumexp, store_summary
from demask_shard.kernels.cuda.tiles import Tile, device_info, stages_that_fit
from demask_shard.kernels.weights import Weight

SLICE_IDS = 256
SMALL_TILE = Tile(tokens=64, outputs=SLICE_IDS, inputs=64, warps=4, stages=4)
LARGE_TILE = Tile(tokens=128, outputs=SLICE_IDS, inputs=64, warps=8, stages=4)
FLOAT32_TILE = Tile(tokens=16, outputs=SLICE_IDS, inputs=16, warps=8, stages=1)
STORED_ROW_TILE = 8
BITS_OF_ONE = tl.constexpr(0x3F800000)
BITS_OF_TWO = tl.constexpr(0x40000000)


def fuses_head(head: Weight) -> bool:
    # Descriptors need TMA, and rows that are aligned to 16 bytes.
    is_aligned = head.values.shape[1] * head.values.itemsize % 16 == 0
    return device_info(head.values.device).has_tma and is_aligned and head.scales is None


def summarize_greedily(states: Tensor, head: Weight, first_id: int, mask_id: int) -> Tensor:
    rows, width = states.shape
    ids = len(head.values)
    slices = triton.cdiv(ids, SLICE_IDS)
    # Each slice of each row gets its normaliser, its top logit and that logit's id.
    results = tuple(states.new_empty(rows, slices, dtype=torch.float32) for _ in range(3))
    if fuses_head(head):
        tile = _choose_tile(states)
        stage_bytes = (tile.tokens + tile.outputs) * tile.inputs * states.itemsize
        _reduce_slice[(triton.cdiv(rows, tile.tokens), slices)](
            TensorDescriptor.from_tensor(states, [tile.tokens, tile.inputs]),
            TensorDescriptor.from_tensor(head.values, [tile.outputs, tile.inputs]),
            results, rows, first_id, mask_id,
            WIDTH=width, IDS=ids, ROW_TILE=tile.tokens, ID_TILE=SLICE_IDS, INPUT_TILE=tile.inputs,
            num_warps=tile.warps,
            num_stages=stages_that_fit(tile.stages, stage_bytes, states.device),
        )  # fmt: skip
    else:
        _reduce_stored_slice[(triton.cdiv(rows, STORED_ROW_TILE), slices)](
            linear_float32(states, head), results, rows, first_id, mask_id,
            IDS=ids, ROW_TILE=STORED_ROW_TILE, ID_TILE=SLICE_IDS, launch_pdl=USE_PDL,
        )  # fmt: skip

    summaries = states.new_empty(rows, SUMMARY_WIDTH.value, dtype=torch.float32)
    _merge_greedy_slices[(rows,)](
        *results, summaries,
        SLICES=slices, PADDED_SLICES=triton.next_power_of_2(slices), launch_pdl=USE_PDL,
    )  # fmt: skip
    return summaries


def _choose_tile(states: Tensor) -> Tile:
    if states.dtype == torch.float32:
        return FLOAT32_TILE
    return SMALL_TILE if len(states) <= SMALL_TILE.tokens else LARGE_TILE


@triton.jit(do_not_specialize=["rows"])
def _reduce_slice(
    states: tl.tensor_descriptor, head: tl.tensor_descriptor, results: tl.tuple, rows: int,
    first_id: int, mask_id: int,
    WIDTH: tl.constexpr, IDS: tl.constexpr, ROW_TILE: tl.constexpr, ID_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    first_row = tl.program_id(0) * ROW_TILE
    logit = tl.zeros([ROW_TILE, ID_TILE], tl.float32)
    for start in range(0, WIDTH, INPUT_TILE):
        weight = head.load([tl.program_id(1) * ID_TILE, start])
        logit = tl.dot(states.load([first_row, start]), weight.T, logit, input_precision="ieee")
    _store_results(logit, results, rows, first_id, mask_id, IDS, ROW_TILE, ID_TILE)


@triton.jit(do_not_specialize=["rows"])
def _reduce_stored_slice(
    logits: tl.tensor, results: tl.tuple, rows: int, first_id: int, mask_id: int,
    IDS: tl.constexpr, ROW_TILE: tl.constexpr, ID_TILE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)[:, None]
    column = tl.program_id(1) * ID_TILE + tl.arange(0, ID_TILE)[None, :]
    logit = tl.load(logits + row * IDS + column, (row < rows) & (column < IDS), 0.0)
    _store_results(logit, results, rows, first_id, mask_id, IDS, ROW_TILE, ID_TILE)


@triton.jit
def _store_results(
    logit: tl.tensor, results: tl.tuple, rows: int, first_id: int, mask_id: int,
    IDS: tl.constexpr, ROW_TILE: tl.constexpr, ID_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Reduces this program's [rows, ids] tile of logits."""
    vocab_slice = tl.program_id(1)
    column = vocab_slice * ID_TILE + tl.arange(0, ID_TILE)[None, :]
    token_id = first_id + column
    if IDS % ID_TILE != 0:
        logit = tl.where(column < IDS, logit, -float("inf"))
    log_norm = _logsumexp_in_any_order(logit)
    top_logit, top_id = best(tl.where(token_id == mask_id, -float("inf"), logit), token_id)

    log_norms, top_logits, top_ids = results
    row = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)
    at = row * tl.num_programs(1) + vocab_slice
    tl.store(log_norms + at, log_norm, row < rows)
    tl.store(top_logits + at, top_logit, row < rows)
    tl.store(top_ids + at, top_id.to(tl.float32), row < rows)


@triton.jit
def _logsumexp_in_any_order(logit: tl.tensor) -> tl.tensor:
    """It adds integers, so a row gets the same bits however a kernel spreads it over threads.

    For a term t from 0 to 1, bits(1 + t) - bits(1) is t in units of 2^-23. A slice's terms then add
    up to 2^31 at most.
    """
    peak = tl.max(logit, 1)
    bits = (1 + tl.exp(logit - peak[:, None])).to(tl.uint32, bitcast=True)
    total = tl.sum(bits - BITS_OF_ONE, 1).to(tl.float32) * 2.0**-23
    has_nan = tl.max(bits, 1) > BITS_OF_TWO
    return tl.where(has_nan, float("nan"), peak + tl.log(total))


@triton.jit
def _merge_greedy_slices(
    log_norms: tl.tensor, top_logits: tl.tensor, top_ids: tl.tensor, summaries: tl.tensor,
    SLICES: tl.constexpr, PADDED_SLICES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0)
    vocab_slice = tl.arange(0, PADDED_SLICES)
    at = row * SLICES + vocab_slice
    real = vocab_slice < SLICES
    log_norm = logsumexp(tl.load(log_norms + at, real, -float("inf")))
    slice_tops = tl.load(top_logits + at, real, -float("inf"))
    slice_top_ids = tl.load(top_ids + at, real, 0).to(tl.int32)
    top, top_id = best(slice_tops, slice_top_ids)
    # Without noise or biases, the candidate is the greedy token and every score is its logit.
    store_summary(
        summaries + row * SUMMARY_WIDTH,
        (log_norm, top_id, top, top),
        (log_norm, top_id, top, top, top),
    )
