"""Multiplies probabilities by the embedding: few outputs, each a sum over the whole vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.tiles import Tile, stages_that_fit

SMALL_TILE = Tile(tokens=64, outputs=64, inputs=64, warps=4, stages=4)
LARGE_TILE = Tile(tokens=128, outputs=256, inputs=64, warps=8, stages=4)
FLOAT32_TILE = Tile(tokens=32, outputs=32, inputs=32, warps=4, stages=1)
# This many slices of the vocabulary are summed apart, or the few outputs would idle the card.
VOCAB_SLICES = 16
SLICE_MULTIPLE = 64  # Every tile's inputs divide it, so the slices do not depend on the tile.


def expected_embeddings(probabilities: Tensor, embedding: Tensor) -> Tensor:
    rows = len(probabilities)
    ids, width = embedding.shape
    tile = _choose_tile(probabilities)
    stage_bytes = (tile.tokens + tile.outputs) * tile.inputs * embedding.itemsize
    sums = embedding.new_empty(VOCAB_SLICES, rows, width, dtype=torch.float32)
    _sum_slice[(triton.cdiv(rows, tile.tokens), triton.cdiv(width, tile.outputs), VOCAB_SLICES)](
        probabilities, embedding, sums, rows, IDS=ids, WIDTH=width,
        SLICE_IDS=triton.cdiv(ids, VOCAB_SLICES * SLICE_MULTIPLE) * SLICE_MULTIPLE,
        ROW_TILE=tile.tokens, CHANNEL_TILE=tile.outputs, ID_TILE=tile.inputs, num_warps=tile.warps,
        num_stages=stages_that_fit(tile.stages, stage_bytes, embedding.device),
    )  # fmt: skip
    # A running sum has one order, where `sum` chooses its own by the tensor's size.
    return sums.cumsum(0)[-1].to(embedding.dtype)


def _choose_tile(probabilities: Tensor) -> Tile:
    if probabilities.dtype == torch.float32:
        return FLOAT32_TILE
    return SMALL_TILE if len(probabilities) <= SMALL_TILE.tokens else LARGE_TILE


@triton.jit(do_not_specialize=["rows"])
def _sum_slice(
    probabilities: tl.tensor, embedding: tl.tensor, sums: tl.tensor, rows: int,
    IDS: tl.constexpr, WIDTH: tl.constexpr, SLICE_IDS: tl.constexpr, ROW_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr, ID_TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE))[None, :]
    vocab_slice = tl.program_id(2).to(tl.int64)

    total = tl.zeros([ROW_TILE, CHANNEL_TILE], tl.float32)
    for start in range(0, SLICE_IDS, ID_TILE):
        token_id = vocab_slice * SLICE_IDS + start + tl.arange(0, ID_TILE)
        real = token_id < IDS
        shares_at = probabilities + row * IDS + token_id[None, :]
        shares = tl.load(shares_at, (row < rows) & real[None, :], 0.0)
        vectors_at = embedding + token_id[:, None] * WIDTH + channel
        vectors = tl.load(vectors_at, real[:, None] & (channel < WIDTH), 0.0)
        total = tl.dot(shares, vectors, total, input_precision="ieee")
    at = sums + (vocab_slice * rows + row) * WIDTH + channel
    tl.store(at, total, (row < rows) & (channel < WIDTH))
