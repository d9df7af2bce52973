"""The head for greedy rows without biases: logits become a few numbers per row while they are still in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from demask_shard.kernels import batch
from demask_shard.kernels.cuda.dense import linear_float32
from demask_shard.kernels.cuda.sampling import summarize_logits
from demask_shard.kernels.cuda.summaries import SUMMARY_WIDTH, best, logsumexp, merge_summaries, store_summary
from demask_shard.kernels.cuda.tiles import Tile, card_of, stages_that_fit

SMALL_TILE, LARGE_TILE, FLOAT32_TILE = Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4), Tile(16, 128, 16, 4, 1)


def summarize_greedily(states: Tensor, head: Tensor, first_id: int, mask_id: int) -> Tensor:
    if not card_of(head.device).has_tma or head.stride(0) * head.itemsize % 16:  # which descriptors need
        return _through_logits(states, head, first_id, mask_id)
    (rows, width), ids = states.shape, len(head)
    tile = FLOAT32_TILE if head.dtype == torch.float32 else SMALL_TILE if rows <= SMALL_TILE.tokens else LARGE_TILE
    stages = stages_that_fit(tile.stages, (tile.tokens + tile.outputs) * tile.inputs * head.itemsize, head.device)
    parts = states.new_empty(rows, triton.cdiv(ids, tile.outputs), batch.SUMMARY_WIDTH, dtype=torch.float32)
    _summarize_greedily[(triton.cdiv(rows, tile.tokens), parts.shape[1])](
        TensorDescriptor.from_tensor(states, [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(head, [tile.outputs, tile.inputs]),
        parts, rows, first_id, mask_id, WIDTH=width, IDS=ids, ROW_TILE=tile.tokens, ID_TILE=tile.outputs,
        INPUT_TILE=tile.inputs, num_warps=tile.warps, num_stages=stages,
    )  # fmt: skip
    return merge_summaries(parts)


def _through_logits(states: Tensor, head: Tensor, first_id: int, mask_id: int) -> Tensor:
    ints, floats = (states.new_zeros(len(states), dtype=dtype) for dtype in (torch.int32, torch.float32))
    pairs = ints.new_zeros(len(states), 2)
    plain = batch.RowColumns(ints, floats, noise_keys=pairs, keep_slots=ints, bias_spans=pairs, biases=floats[:0])
    return summarize_logits(linear_float32(states, head), plain, first_id, mask_id)


@triton.jit(do_not_specialize=["rows"])
def _summarize_greedily(
    states: tl.tensor_descriptor, head: tl.tensor_descriptor, parts: tl.tensor, rows: int, first_id: int, mask_id: int,
    WIDTH: tl.constexpr, IDS: tl.constexpr, ROW_TILE: tl.constexpr, ID_TILE: tl.constexpr, INPUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    first_row, part = tl.program_id(0) * ROW_TILE, tl.program_id(1)
    logit = tl.zeros([ROW_TILE, ID_TILE], tl.float32)
    for start in range(0, WIDTH, INPUT_TILE):
        weight = head.load([part * ID_TILE, start])
        logit = tl.dot(states.load([first_row, start]), weight.T, logit, input_precision="ieee")

    row, column = first_row + tl.arange(0, ROW_TILE), part * ID_TILE + tl.arange(0, ID_TILE)[None, :]
    if IDS % ID_TILE != 0:
        logit = tl.where(column < IDS, logit, -float("inf"))
    log_norm = logsumexp(logit)
    top, top_id = best(tl.where(first_id + column == mask_id, -float("inf"), logit), first_id + column)
    summary = parts + (row * tl.num_programs(1) + part) * SUMMARY_WIDTH
    store_summary(summary, (log_norm, top_id, top, log_norm, top_id, top, top), row < rows)
