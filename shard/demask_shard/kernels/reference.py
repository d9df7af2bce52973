"""Every operation in plain PyTorch.

T tokens, D hidden size, H query heads, K key/value heads, d head size, E experts, I feed-forward width, R rows.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.batch import NO_MIX, NO_SLOT, PAGE_SIZE, AttentionWork, RowBatch, TokenBatch
from demask_shard.kernels.experts import Choices, ExpertMatrices
from demask_shard.kernels.noise import gumbel
from demask_shard.kernels.routing import Routing, RoutingRule


def blend_inputs(embedded: Tensor, mask_embedding: Tensor, kept: Tensor | None, batch: TokenBatch) -> Tensor:
    """Applies `batch.mix` and `batch.smoothing` to [T, D] embeddings. `kept` is [slots, D]."""
    token, mask, share = embedded.float(), mask_embedding.float(), batch.mix[:, None]
    blend = share * token + (1 - share) * mask
    length = share * token.norm(dim=-1, keepdim=True) + (1 - share) * mask.norm()
    inputs = torch.where(share == NO_MIX, token, blend * length / (blend.norm(dim=-1, keepdim=True) + 1e-6))
    if kept is not None:
        smoothed = batch.smoothing > 0
        inputs[smoothed] += batch.smoothing[smoothed, None] * kept[batch.slots[smoothed]]
    return inputs.to(embedded.dtype)


def add_rms_norm(update: Tensor | Choices, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds [T, D] `update` to `residual` in place, and returns the sum normalised."""
    residual += sum_choices(update) if isinstance(update, Choices) else update
    return _rms_norm(residual, weight, eps)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


def rotate_and_store(
    qkv: Tensor, qk_norm: Tensor | None, eps: float, rotary: Tensor, cache: Tensor, batch: TokenBatch
) -> Tensor:
    """Normalises and rotates queries and keys, writes keys and values to their slots, and returns [T, H, d] queries.

    qkv: [T, H + 2K, d]; qk_norm: [2, d]; rotary: [positions, 2, pairs] cosines and sines; cache: [2, slots, K, d].
    """
    kv_heads = cache.shape[2]
    queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if qk_norm is not None:
        queries, keys = _rms_norm(queries, qk_norm[0], eps), _rms_norm(keys, qk_norm[1], eps)
    cos, sin = rotary[batch.positions, None].unbind(2)
    live = batch.slots != NO_SLOT
    cache[:, batch.slots[live]] = torch.stack([_rotate(keys, cos, sin)[live], values[live]])
    return _rotate(queries, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    u, v, rest = heads.float().tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], dim=-1).to(heads.dtype)


def tile_tokens(group_size: int) -> int:
    """The most tokens that `attend` takes in one tile, when `group_size` query heads share a key/value head."""
    return 512


def divide_attention(batch: TokenBatch, kv_heads: int) -> AttentionWork:
    """Here every tile stays whole."""
    return AttentionWork(batch.tiles, joins=batch.tiles[:0])


def attend(queries: Tensor, cache: Tensor, batch: TokenBatch, work: AttentionWork) -> Tensor:
    """Attention of [T, H, d] queries over their requests' pages, each up to its horizon."""
    output = torch.zeros_like(queries)
    for first, count, table in work.pieces.tolist():
        if count == 0:
            continue
        tile = slice(first, first + count)
        horizons = batch.horizons[tile]
        seen = torch.arange(int(horizons.max()), device=queries.device)
        slots = batch.pages[table + seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
        keys, values = cache.index_select(1, slots).transpose(1, 2).split(1)  # [1, K, seen, d]
        heads = queries[None, tile].transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, keys, values, seen < horizons[:, None], enable_gqa=True)
        output[tile] = attended[0].transpose(0, 1)
    return output


def gated_silu(gate_up: Tensor) -> Tensor:
    """[T, 2I] to [T, I], which takes the gate's place: these are a dense layer's largest tensors."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate, inplace=True).mul_(up)


def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    """A product whose result is not rounded to the model's dtype."""
    return F.linear(x.float(), weight.float())


def route(logits: Tensor, bias: Tensor, rule: RoutingRule, slots: Tensor, counts: Tensor) -> Routing:
    """Chooses experts from [T, E] router logits. `bias` sways the choice but not the weights. Fills zeroed `counts`."""
    tokens = len(logits)
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    appeal = (scores + bias).view(tokens, rule.groups, -1)
    if rule.top_groups < rule.groups:
        group_scores = appeal.topk(2).values.sum(-1)
        losers = group_scores.argsort(descending=True, stable=True)[:, rule.top_groups :]
        appeal = appeal.scatter(1, losers[..., None].expand(-1, -1, appeal.shape[2]), -math.inf)
    chosen = appeal.flatten(1).argsort(descending=True, stable=True)[:, : rule.top_k]
    weights = scores.gather(1, chosen)
    if rule.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)

    routed = torch.where((chosen >= rule.held.start) & (chosen < rule.held.stop), chosen - rule.held.start, -1)
    shared = torch.arange(len(rule.held), len(counts), device=logits.device).expand(tokens, -1)
    experts = torch.cat([routed, shared], dim=1).masked_fill(slots[:, None] == NO_SLOT, -1)
    weights = F.pad(weights * rule.scale, (0, rule.num_shared), value=1.0).masked_fill(experts < 0, 0)

    taken = experts.flatten() == torch.arange(len(counts), device=logits.device)[:, None]  # [held, T * C]
    counts += taken.sum(1)
    pairs = taken.argsort(descending=True, stable=True)[:, :tokens]
    return Routing(weights, pairs.int().contiguous(), counts)


def run_experts(x: Tensor, gate_up: ExpertMatrices, down: ExpertMatrices, routing: Routing) -> Choices:
    """Each token's chosen feed-forwards. x: [T, D]; gate_up: [held, 2I, D]; down: [held, D, I]."""
    results = x.new_zeros(*routing.weights.shape, x.shape[1])
    for expert, count in enumerate(routing.counts.tolist()):
        if count:
            pairs = routing.pairs[expert, :count]
            hidden = gated_silu(_expert_product(x[pairs // routing.weights.shape[1]], gate_up, expert))
            results.flatten(0, 1)[pairs] = _expert_product(hidden, down, expert)
    return Choices(results, routing.weights)


def _expert_product(x: Tensor, matrices: ExpertMatrices, expert: int) -> Tensor:
    values, scales = matrices.values[expert], matrices.scales
    return F.linear(x, values if scales is None else (values.float() * scales[expert, :, None]).to(x.dtype))


def sum_choices(choices: Choices) -> Tensor:
    """[T, C, D] to [T, D]."""
    weights = choices.weights[..., None]
    return torch.where(weights == 0, 0, weights * choices.results).sum(1).to(choices.results.dtype)


def summarize_greedily(states: Tensor, head: Tensor, first_id: int, mask_id: int) -> Tensor:
    """`summarize_logits` of [R, D] states under the [ids, D] head, where no row has a temperature or a bias."""
    logits = linear_float32(states, head)
    is_mask = torch.arange(first_id, first_id + len(head), device=head.device) == mask_id
    log_norm, (top, index) = logits.logsumexp(-1), logits.masked_fill(is_mask, -math.inf).max(-1)
    return torch.stack([log_norm, index + first_id, top, log_norm, index + first_id, top, top], dim=1)


def summarize_logits(logits: Tensor, rows: RowBatch, first_id: int, mask_id: int) -> Tensor:
    """Reduces float32 [R, ids] logits of the token ids from `first_id` on to one Summary per row."""
    width = logits.shape[1]
    biased = logits.clone()
    for row, (first, count) in enumerate(rows.bias_spans.tolist()):
        for token_id, amount in rows.biases[first : first + count].tolist() if count else ():
            if 0 <= token_id - first_id < width:
                biased[row, int(token_id) - first_id] += amount

    token_ids = np.arange(first_id, first_id + width)
    is_mask = torch.from_numpy(token_ids == mask_id).to(logits.device)
    scores = biased.masked_fill(is_mask, -math.inf)
    if (sampled := rows.temperatures > 0).any():
        noise = torch.from_numpy(gumbel(rows.noise_keys[sampled].cpu().numpy(), token_ids)).to(logits.device)
        scores[sampled] += rows.temperatures[sampled, None] * noise

    greedy_logit, greedy = logits.masked_fill(is_mask, -math.inf).max(-1)
    score, candidate = scores.max(-1)
    candidate_logit = biased.gather(1, candidate[:, None])[:, 0]
    raw_columns = [logits.logsumexp(-1), greedy + first_id, greedy_logit]
    return torch.stack([*raw_columns, biased.logsumexp(-1), candidate + first_id, score, candidate_logit], dim=1)


def merge_summaries(parts: Tensor) -> Tensor:
    """Joins [R, parts, 7] summaries of consecutive ranges of token ids into [R, 7]."""
    rows = torch.arange(len(parts), device=parts.device)
    greedy = parts[rows, parts[..., 2].argmax(1), 1:3]
    candidate = parts[rows, parts[..., 5].argmax(1), 4:7]
    return torch.cat([parts[..., 0:1].logsumexp(1), greedy, parts[..., 3:4].logsumexp(1), candidate], dim=1)
