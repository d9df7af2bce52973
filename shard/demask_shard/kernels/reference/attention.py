"""Rotary embedding, the KV write and paged attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.batch import AttentionWork, TokenBatch
from demask_shard.kernels.reference.pointwise import rms_norm
from demask_shard.step.pages import NO_SLOT, PAGE_SIZE
from demask_shard.step.segments import Geometry

QUERY_TILE = 512  # tokens; it bounds the memory that the scores take


def rotate_and_store(
    qkv: Tensor,
    norms: Tensor | None,
    eps: float,
    rotary: Tensor,
    cache: Tensor,
    batch: TokenBatch,
) -> Tensor:
    """Normalises and rotates queries and keys, and stores keys and values.

    Returns the [T, H, d] queries.

    qkv is [T, H + 2K, d], rotary holds [positions, 2, pairs] cosines and sines, and the cache is
    [2, slots, K, d]. `norms` is [2, d] for queries and keys, or [3, d] for values too.
    """
    kv_heads = cache.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    queries, keys, values = qkv.split([heads, kv_heads, kv_heads], dim=1)
    if norms is not None:
        queries = rms_norm(queries, norms[0], eps)
        keys = rms_norm(keys, norms[1], eps)
        if len(norms) == 3:
            values = rms_norm(values, norms[2], eps)

    cos, sin = rotary[batch.positions, None].unbind(2)
    keys = _rotate(keys, cos, sin)
    real = batch.slots != NO_SLOT
    cache[:, batch.slots[real]] = torch.stack([keys[real], values[real]])
    return _rotate(queries, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    u, v, rest = heads.float().tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], dim=-1).to(heads.dtype)


def plan_attention(batch: TokenBatch, heads: int, cache: Tensor) -> AttentionWork:
    """Here a task is a query tile's first token, its end and the start of its page table."""
    tasks = []
    for row in batch.inputs.segments.tolist():
        segment: Geometry[int] = Geometry._make(row)
        end = segment.first_token + segment.length
        for first in range(segment.first_token, end, QUERY_TILE):
            tasks.append((first, min(first + QUERY_TILE, end), segment.first_page))
    return AttentionWork(tasks=torch.tensor(tasks), merges=torch.empty(0))


def attend(
    queries: Tensor, cache: Tensor, batch: TokenBatch, work: AttentionWork, scale: float
) -> Tensor:
    """Attention of [T, H, d] queries, each over its visible range of its segment's pages."""
    output = torch.zeros_like(queries)
    for first, end, first_page in work.tasks.tolist():
        visible_from = batch.visible_from[first:end, None]
        visible_to = batch.visible_to[first:end, None]
        positions = torch.arange(int(visible_from[0]), int(visible_to[-1]), device=queries.device)
        visible = (positions >= visible_from) & (positions < visible_to)

        pages = batch.inputs.pages[first_page + positions // PAGE_SIZE]
        slots = pages * PAGE_SIZE + positions % PAGE_SIZE
        # Each is [1, K, positions, d].
        keys, values = cache.index_select(1, slots).transpose(1, 2).split(1)
        tile = queries[None, first:end].transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            tile, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[first:end] = attended[0].transpose(0, 1)
    return output
