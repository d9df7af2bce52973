"""The head for greedy rows.

Each slice of logits becomes three numbers while it is still in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.cuda.products import linear_float32
from demask_shard.kernels.cuda.sampling import summarize_logits
from demask_shard.kernels.cuda.summaries import SUMMARY_WIDTH, best, logsumexp, store_summary
from demask_shard.kernels.cuda.tiles import Tile, device_info, stages_that_fit
from demask_shard.kernels.weights import Weight
from demask_shard.step.rows import Rows

# A row's normaliser is summed in the same order under both 16-bit tiles, because they take
# vocabulary slices of one width, and give each warp 16 whole rows of a slice.
SMALL_TILE = Tile(tokens=64, outputs=256, inputs=64, warps=4, stages=4)
LARGE_TILE = Tile(tokens=128, outputs=256, inputs=64, warps=8, stages=4)
FLOAT32_TILE = Tile(tokens=16, outputs=128, inputs=16, warps=4, stages=1)


def fuses_head(head: Weight) -> bool:
    # Descriptors need TMA, and rows that are aligned to 16 bytes.
    is_aligned = head.values.shape[1] * head.values.itemsize % 16 == 0
    return device_info(head.values.device).has_tma and is_aligned and head.scales is None


def summarize_greedily(states: Tensor, head: Weight, first_id: int, mask_id: int) -> Tensor:
    rows, width = states.shape
    if not fuses_head(head):
        return _summarize_stored_logits(states, head, first_id, mask_id)

    tile = _choose_tile(states)
    ids = len(head.values)
    slices = triton.cdiv(ids, tile.outputs)
    stage_bytes = (tile.tokens + tile.outputs) * tile.inputs * states.itemsize
    log_norms, top_logits, top_ids = (
        states.new_empty(rows, slices, dtype=torch.float32) for _ in range(3)
    )
    _reduce_slice[(triton.cdiv(rows, tile.tokens), slices)](
        TensorDescriptor.from_tensor(states, [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(head.values, [tile.outputs, tile.inputs]),
        log_norms, top_logits, top_ids, rows, first_id, mask_id,
        WIDTH=width, IDS=ids, ROW_TILE=tile.tokens, ID_TILE=tile.outputs, INPUT_TILE=tile.inputs,
        num_warps=tile.warps, num_stages=stages_that_fit(tile.stages, stage_bytes, states.device),
    )  # fmt: skip

    summaries = log_norms.new_empty(rows, SUMMARY_WIDTH.value)
    _merge_greedy_slices[(rows,)](
        log_norms, top_logits, top_ids, summaries,
        SLICES=slices, PADDED_SLICES=triton.next_power_of_2(slices), launch_pdl=USE_PDL,
    )  # fmt: skip
    return summaries


def _choose_tile(states: Tensor) -> Tile:
    if states.dtype == torch.float32:
        return FLOAT32_TILE
    return SMALL_TILE if len(states) <= SMALL_TILE.tokens else LARGE_TILE


def _summarize_stored_logits(states: Tensor, head: Weight, first_id: int, mask_id: int) -> Tensor:
    integers = states.new_zeros(len(states), 2, dtype=torch.int32)
    floats = integers.float()
    rows = Rows(
        tokens=integers,
        temperatures=floats,
        noise_keys=integers,
        keep_slots=integers,
        bias_ids=integers[:, :0],
        bias_amounts=floats[:, :0],
    )
    return summarize_logits(linear_float32(states, head), rows, first_id, mask_id)


@triton.jit(do_not_specialize=["rows"])
def _reduce_slice(
    states: tl.tensor_descriptor, head: tl.tensor_descriptor,
    log_norms: tl.tensor, top_logits: tl.tensor, top_ids: tl.tensor, rows: int, first_id: int,
    mask_id: int,
    WIDTH: tl.constexpr, IDS: tl.constexpr, ROW_TILE: tl.constexpr, ID_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    first_row = tl.program_id(0) * ROW_TILE
    vocab_slice = tl.program_id(1)
    logit = tl.zeros([ROW_TILE, ID_TILE], tl.float32)
    for start in range(0, WIDTH, INPUT_TILE):
        weight = head.load([vocab_slice * ID_TILE, start])
        logit = tl.dot(states.load([first_row, start]), weight.T, logit, input_precision="ieee")

    column = vocab_slice * ID_TILE + tl.arange(0, ID_TILE)[None, :]
    token_id = first_id + column
    if IDS % ID_TILE != 0:
        logit = tl.where(column < IDS, logit, -float("inf"))
    log_norm = logsumexp(logit)
    top_logit, top_id = best(tl.where(token_id == mask_id, -float("inf"), logit), token_id)

    row = first_row + tl.arange(0, ROW_TILE)
    at = row * tl.num_programs(1) + vocab_slice
    tl.store(log_norms + at, log_norm, row < rows)
    tl.store(top_logits + at, top_logit, row < rows)
    tl.store(top_ids + at, top_id.to(tl.float32), row < rows)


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
