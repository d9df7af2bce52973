"""Query and key norm, rotary embedding and the KV write, in one pass over the projections."""

import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs

HEADS_PER_PROGRAM = 8


def rotate_and_store(
    qkv: Tensor,
    norms: Tensor | None,
    eps: float,
    rotary: Tensor,
    cache: Tensor,
    batch: TokenBatch,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[2]
    queries = qkv.new_empty(tokens, all_heads - 2 * kv_heads, head_dim)
    _rotate_and_store[(tokens, triton.cdiv(all_heads, HEADS_PER_PROGRAM))](
        qkv, norms, rotary, batch.positions, batch.slots, queries, cache[0], cache[1], eps,
        HEADS=queries.shape[1], KV_HEADS=kv_heads, HEAD_DIM=head_dim, PAIRS=rotary.shape[2],
        PADDED_DIM=triton.next_power_of_2(head_dim), HEAD_TILE=HEADS_PER_PROGRAM,
        VALUE_NORM=norms is not None and len(norms) == 3, launch_pdl=USE_PDL,
    )  # fmt: skip
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, norms: tl.tensor, rotary: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    PADDED_DIM: tl.constexpr, HEAD_TILE: tl.constexpr, VALUE_NORM: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_head = channel < HEAD_DIM
    inside = (head < HEADS + 2 * KV_HEADS) & in_head
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    # Each channel is read with the one that it rotates against; past the rotary channels that is
    # itself.
    rotates = channel < 2 * PAIRS
    partner = tl.where(rotates, (channel + PAIRS) % (2 * PAIRS), channel)
    angle = rotary + tl.load(positions + token) * 2 * PAIRS + channel % PAIRS
    cos = tl.load(angle, rotates, 1.0)
    sin = tl.load(angle + PAIRS, rotates, 0.0)
    slot = tl.load(slots + token).to(tl.int64)

    await_inputs()
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    raw = tl.load(source + channel, inside, 0.0)
    x = raw.to(tl.float32)
    other = tl.load(source + partner, inside, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        weight = norms + tl.where(is_query, 0, HEAD_DIM)
        if VALUE_NORM:
            weight += tl.where(is_value, HEAD_DIM, 0)
        x *= scale * tl.load(weight + channel, inside, 0.0).to(tl.float32)
        other *= scale * tl.load(weight + partner, inside, 0.0).to(tl.float32)

    rotated = x * cos + other * tl.where(channel < PAIRS, -sin, sin)

    tl.store(queries + (token * HEADS + head) * HEAD_DIM + channel, rotated, inside & is_query)
    if slot >= 0:
        at = (slot * KV_HEADS + head % KV_HEADS) * HEAD_DIM + channel  # KV_HEADS divides HEADS
        tl.store(keys + at, rotated, inside & (head >= HEADS) & (head < HEADS + KV_HEADS))
        tl.store(values + at, x if VALUE_NORM else raw, inside & is_value)
