"""Paged attention with a horizon per token, which covers block-causal, full and causal masks alike."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import PAGE_SIZE, TokenBatch
from demask_shard.kernels.cuda.chaining import CHAINED, await_inputs
from demask_shard.kernels.cuda.tiles import card_of, stages_that_fit

QUERY_ROWS = 64  # (token, query head) pairs per program; the heads of a group share each load of keys and values
MOST_SPLITS = 16
JOINED_PARTS = 32  # per program


def tile_tokens(group_size: int) -> int:
    return max(1, QUERY_ROWS // int(triton.next_power_of_2(group_size)))


def attend(queries: Tensor, cache: Tensor, batch: TokenBatch) -> Tensor:
    """A step with too few tiles to occupy the card splits each one's context among several programs."""
    tokens, heads, head_dim = queries.shape
    kv_heads = cache.shape[2]
    group, padded_dim = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    full_tiles = triton.cdiv(tokens, tile_tokens(group))
    splits = _splits(full_tiles * kv_heads, queries.device)
    lanes = min(len(batch.tiles), 2 * full_tiles)  # a graph's list has room for the worst case, and is mostly empty
    output = parts = torch.empty_like(queries)
    log_norms = None
    if splits > 1:
        parts = queries.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        log_norms = queries.new_empty(tokens, heads, splits, dtype=torch.float32)
    # The pipeline has two stages for each buffer of keys and values, since page numbers are loaded first.
    keys, stages = (32, 1) if queries.dtype == torch.float32 else (32, 7) if splits > 1 else (64, 5)
    stages = stages_that_fit(stages, keys * padded_dim * queries.itemsize * 3 // 2, queries.device)
    _attend[(lanes * splits * kv_heads,)](
        queries, cache[0], cache[1], batch.tiles, batch.horizons, batch.pages, parts, log_norms,
        math.log2(math.e) / math.sqrt(head_dim), len(batch.tiles),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE=PAGE_SIZE, SPLITS=splits,
        PADDED_GROUP=triton.next_power_of_2(group), PADDED_DIM=padded_dim, TOKENS=tile_tokens(group),
        KEYS=keys, num_warps=4, num_stages=stages, launch_pdl=CHAINED,
    )  # fmt: skip
    if log_norms is not None:
        _join_splits[(triton.cdiv(log_norms.numel(), JOINED_PARTS),)](
            parts, log_norms, output, tokens * heads,
            HEAD_DIM=head_dim, PADDED_DIM=padded_dim, SPLITS=splits, HEADS=JOINED_PARTS // splits, launch_pdl=CHAINED,
        )  # fmt: skip
    return output


def _splits(programs: int, device: torch.device) -> int:
    """The largest power of two that leaves each program a multiprocessor of its own."""
    return min(MOST_SPLITS, 1 << max(0, (card_of(device).multiprocessors // programs).bit_length() - 1))


@triton.jit(do_not_specialize=["tile_count"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor, horizons: tl.tensor, pages: tl.tensor,
    parts: tl.tensor, log_norms: tl.tensor, scale: float, tile_count: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, SPLITS: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_DIM: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tile, lanes = tl.program_id(0) // (SPLITS * KV_HEADS), tl.num_programs(0) // (SPLITS * KV_HEADS)
    while tl.load(tiles + 3 * tile + 1, tile < tile_count, 0) > 0:  # empty tiles come last
        _attend_tile(
            queries, keys, values, tiles + 3 * tile, horizons, pages, parts, log_norms, scale,
            KV_HEADS, GROUP, HEAD_DIM, PAGE, SPLITS, PADDED_GROUP, PADDED_DIM, TOKENS, KEYS,
        )  # fmt: skip
        tile += lanes
    await_inputs()


@triton.jit
def _attend_tile(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tile: tl.tensor, horizons: tl.tensor, pages: tl.tensor,
    parts: tl.tensor, log_norms: tl.tensor, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr, SPLITS: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_DIM: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    split, kv_head = tl.program_id(0) // KV_HEADS % SPLITS, tl.program_id(0) % KV_HEADS
    first, count, table = tl.load(tile), tl.load(tile + 1), pages + tl.load(tile + 2)
    row = tl.arange(0, TOKENS * PADDED_GROUP)
    token, member = first + row // PADDED_GROUP, row % PADDED_GROUP
    real = (token < first + count) & (member < GROUP)
    horizon = tl.load(horizons + token, real, 0)
    share = tl.cdiv(tl.max(horizon), SPLITS * KEYS) * KEYS
    end = tl.minimum(tl.max(horizon), (split + 1) * share)
    await_inputs()

    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_head = channel < HEAD_DIM
    query = tl.load(queries + head[:, None] * HEAD_DIM + channel, real[:, None] & in_head, 0.0)

    # Online softmax in base 2. A row may see nothing in its split, so `peak` starts finite.
    peak = tl.full([TOKENS * PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([TOKENS * PADDED_GROUP], tl.float32)
    mixed = tl.zeros([TOKENS * PADDED_GROUP, PADDED_DIM], tl.float32)
    for start in range(split * share, end, KEYS):
        position = start + tl.arange(0, KEYS)
        # Slots past `end` may hold an earlier request's NaN, which a zero weight would not cancel: never load them.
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
    part = head * SPLITS + split
    tl.store(parts + part[:, None] * HEAD_DIM + channel, mixed * (1 / total)[:, None], real[:, None] & in_head)
    if SPLITS > 1:
        tl.store(log_norms + part, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["heads"])
def _join_splits(
    parts: tl.tensor, log_norms: tl.tensor, output: tl.tensor, heads: int,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, SPLITS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    head = tl.minimum(tl.program_id(0) * HEADS + tl.arange(0, HEADS), heads - 1)[:, None]
    part, channel = head * SPLITS + tl.arange(0, SPLITS)[None, :], tl.arange(0, PADDED_DIM)[None, :]
    mixed = tl.load(parts + part[:, :, None] * HEAD_DIM + channel[None, :, :], channel[None, :, :] < HEAD_DIM)
    log_norm = tl.load(log_norms + part)
    weight = tl.exp2(log_norm - tl.max(log_norm, 1, keep_dims=True))
    share = weight / tl.sum(weight, 1, keep_dims=True)
    tl.store(output + head * HEAD_DIM + channel, tl.sum(share[:, :, None] * mixed, 1), channel < HEAD_DIM)
