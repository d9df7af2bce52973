"""Paged attention with a horizon per token, which covers block-causal, full and causal masks alike."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import PAGE_SIZE, TokenBatch

QUERY_ROWS = 64  # (token, query head) pairs per program; the heads of a group share each load of keys and values


def tile_tokens(group_size: int) -> int:
    return max(1, QUERY_ROWS // int(triton.next_power_of_2(group_size)))


def attend(queries: Tensor, cache: Tensor, batch: TokenBatch) -> Tensor:
    _, heads, head_dim = queries.shape
    kv_heads = cache.shape[2]
    group = heads // kv_heads
    output = torch.empty_like(queries)
    wide = queries.dtype == torch.float32
    _attend[(len(batch.tiles), kv_heads)](
        queries, cache[0], cache[1], batch.tiles, batch.horizons, batch.pages, output,
        math.log2(math.e) / math.sqrt(head_dim),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE=PAGE_SIZE,
        PADDED_GROUP=triton.next_power_of_2(group), PADDED_DIM=max(16, triton.next_power_of_2(head_dim)),
        TOKENS=tile_tokens(group), KEYS=32 if wide else 64, num_warps=4, num_stages=1 if wide else 3,
    )  # fmt: skip
    return output


@triton.jit
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor, horizons: tl.tensor, pages: tl.tensor,
    output: tl.tensor, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_DIM: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = tiles + tl.program_id(0) * 3, tl.program_id(1)
    first, count, table = tl.load(tile), tl.load(tile + 1), pages + tl.load(tile + 2)
    if count == 0:
        return

    row = tl.arange(0, TOKENS * PADDED_GROUP)
    token, member = first + row // PADDED_GROUP, row % PADDED_GROUP
    real = (token < first + count) & (member < GROUP)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_head = channel < HEAD_DIM
    query_at = ((token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member)[:, None] * HEAD_DIM + channel
    query = tl.load(queries + query_at, real[:, None] & in_head, 0.0)
    horizon = tl.load(horizons + token, real, 1)
    end = tl.max(horizon)

    # Online softmax in base 2. Every row sees position 0, so `peak` is finite after the first round.
    peak = tl.full([TOKENS * PADDED_GROUP], -float("inf"), tl.float32)
    total = tl.zeros([TOKENS * PADDED_GROUP], tl.float32)
    mixed = tl.zeros([TOKENS * PADDED_GROUP, PADDED_DIM], tl.float32)
    for start in range(0, end, KEYS):
        position = start + tl.arange(0, KEYS)
        # Slots past `end` may hold an earlier request's NaN, which a zero weight would not cancel: never load them.
        written = position < end
        slot = tl.load(table + position // PAGE, written, 0).to(tl.int64) * PAGE + position % PAGE
        at = (slot * KV_HEADS + kv_head)[:, None] * HEAD_DIM + channel
        key = tl.load(keys + at, written[:, None] & in_head, 0.0)
        value = tl.load(values + at, written[:, None] & in_head, 0.0)

        score = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        score = tl.where(position[None, :] < horizon[:, None], score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight = tl.exp2(score - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weight, 1)
        mixed = tl.dot(weight.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(output + query_at, mixed / total[:, None], real[:, None] & in_head)
