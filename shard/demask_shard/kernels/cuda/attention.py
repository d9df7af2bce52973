"""Paged attention with a horizon per token, which covers block-causal, full and causal masks alike."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import PAGE_SIZE, AttentionWork, TokenBatch
from demask_shard.kernels.cuda.chaining import CHAINED, await_inputs
from demask_shard.kernels.cuda.pieces import JOIN_WIDTH, MOST_PARTS, PIECE_WIDTH
from demask_shard.kernels.cuda.tiles import stages_that_fit

QUERY_ROWS = 64  # (token, query head) pairs per program; the heads of a group share each load of keys and values
JOINED_ROWS = 4  # per program


def tile_tokens(group_size: int) -> int:
    return max(1, QUERY_ROWS // int(triton.next_power_of_2(group_size)))


def attend(queries: Tensor, cache: Tensor, batch: TokenBatch, work: AttentionWork) -> Tensor:
    """The piece of a whole tile writes its output. Those of a cut one write *parts*, which a second kernel joins."""
    (tokens, heads, head_dim), kv_heads = queries.shape, cache.shape[2]
    group, padded_dim = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    rows, full_tiles = tile_tokens(group) * triton.next_power_of_2(group), triton.cdiv(tokens, tile_tokens(group))
    output = torch.empty_like(queries)
    parts = queries.new_empty(2 * len(work.joins), kv_heads, rows, padded_dim, dtype=torch.float32)
    log_norms = parts.new_empty(parts.shape[:-1])
    shape = (kv_heads, group, triton.next_power_of_2(group), head_dim, padded_dim, rows)

    # The pipeline has two stages for each buffer of keys and values, since page numbers are loaded first.
    keys, stages = (16, 1) if queries.dtype == torch.float32 else (32, 7) if full_tiles < len(work.joins) else (64, 5)
    stages = stages_that_fit(stages, keys * padded_dim * queries.itemsize * 3 // 2, queries.device)
    lanes = min(len(work.pieces), 2 * max(full_tiles, len(work.joins)))  # the list has room for the worst case
    _attend[(lanes * kv_heads,)](
        queries, cache[0], cache[1], work.pieces, batch.horizons, batch.pages, output, parts, log_norms,
        math.log2(math.e) / math.sqrt(head_dim), len(work.pieces), *shape, PAGE=PAGE_SIZE, KEYS=keys,
        num_warps=4, num_stages=stages, launch_pdl=CHAINED,
    )  # fmt: skip
    _join_parts[(rows // JOINED_ROWS, kv_heads, len(work.joins))](
        work.joins, parts, log_norms, output, *shape, JOINED_ROWS=JOINED_ROWS, MOST_PARTS=MOST_PARTS, launch_pdl=CHAINED
    )
    return output


@triton.jit(do_not_specialize=["piece_count"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, pieces: tl.tensor, horizons: tl.tensor, pages: tl.tensor,
    output: tl.tensor, parts: tl.tensor, log_norms: tl.tensor, scale: float, piece_count: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, channel = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    in_head = channel < HEAD_DIM
    while tl.load(pieces + index * PIECE_WIDTH + 1, index < piece_count, 0) > 0:
        piece = pieces + index * PIECE_WIDTH
        table, begin, end, part = pages + tl.load(piece + 2), tl.load(piece + 3), tl.load(piece + 4), tl.load(piece + 5)
        token, head, real = _locate(piece, row, kv_head, KV_HEADS, GROUP, PADDED_GROUP)
        horizon = tl.load(horizons + token, real, 0)
        await_inputs()
        query = tl.load(queries + head[:, None] * HEAD_DIM + channel, real[:, None] & in_head, 0.0)

        # Online softmax in base 2. A row may see nothing in its piece, so `peak` starts finite.
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
        for start in range(begin, end, KEYS):
            position = start + tl.arange(0, KEYS)
            # Slots past `end` may hold an earlier request's NaN, which a zero weight would not cancel.
            written = position < end
            slot = tl.load(table + position // PAGE, written, 0) * PAGE + position % PAGE
            at = slot.to(tl.int64)[:, None] * (KV_HEADS * HEAD_DIM) + (kv_head * HEAD_DIM + channel)
            key = tl.load(keys + at, written[:, None] & in_head, 0.0)
            value = tl.load(values + at, written[:, None] & in_head, 0.0)

            score = tl.dot(query, tl.trans(key), input_precision="ieee")
            score = tl.where(position[None, :] < horizon[:, None], score, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
            weight = tl.exp2(score * scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weight, 1)
            mixed = tl.dot(weight.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
            peak = new_peak

        total = tl.where(total == 0, 1.0, total)
        mixed *= (1 / total)[:, None]
        if part < 0:
            tl.store(output + head[:, None] * HEAD_DIM + channel, mixed, real[:, None] & in_head)
        else:
            part_row = (part * KV_HEADS + kv_head) * ROWS + row
            tl.store(parts + part_row[:, None] * PADDED_DIM + channel, mixed)
            tl.store(log_norms + part_row, peak + tl.log2(total))
        index += tl.num_programs(0) // KV_HEADS
    await_inputs()


@triton.jit
def _join_parts(
    joins: tl.tensor, parts: tl.tensor, log_norms: tl.tensor, output: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, JOINED_ROWS: tl.constexpr, MOST_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    row, kv_head = tl.program_id(0) * JOINED_ROWS + tl.arange(0, JOINED_ROWS), tl.program_id(1)
    join = joins + tl.program_id(2) * JOIN_WIDTH
    first_part, part_count = tl.load(join + 2), tl.load(join + 3)
    _, head, real = _locate(join, row, kv_head, KV_HEADS, GROUP, PADDED_GROUP)
    if (part_count > 0) | (tl.program_id(2) == 0):  # the rest make room at once
        await_inputs()
    if part_count == 0:
        return

    part, channel = tl.arange(0, MOST_PARTS)[None, :], tl.arange(0, PADDED_DIM)[None, :]
    part_row, used = ((first_part + part) * KV_HEADS + kv_head) * ROWS + row[:, None], part < part_count
    mixed = tl.load(parts + part_row[:, :, None] * PADDED_DIM + channel[None, :, :], used[:, :, None], 0.0)
    log_norm = tl.load(log_norms + part_row, used, -float("inf"))
    weight = tl.exp2(log_norm - tl.max(log_norm, 1, keep_dims=True))
    joined = tl.sum((weight / tl.sum(weight, 1, keep_dims=True))[:, :, None] * mixed, 1)
    tl.store(output + head[:, None] * HEAD_DIM + channel, joined, real[:, None] & (channel < HEAD_DIM))


@triton.jit
def _locate(
    tile: tl.tensor, row: tl.tensor, kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For rows of a tile: the token, the index among all tokens' query heads, and whether the row is no padding."""
    offset, member = row // PADDED_GROUP, row % PADDED_GROUP
    token = tl.load(tile) + offset
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    return token, head, (offset < tl.load(tile + 1)) & (member < GROUP)
