"""Routing, and the experts' feed-forwards."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels.experts import ExpertOutputs, Routing, RoutingRule
from demask_shard.kernels.reference.products import gated_linear, linear
from demask_shard.kernels.weights import Weight
from demask_shard.step.pages import NO_SLOT

ELSEWHERE = -1  # stands for an expert that this rank does not compute


def route(
    logits: Tensor,
    bias: Tensor,
    rule: RoutingRule,
    slots: Tensor,
    counts: Tensor,
    gains: Tensor | None = None,
) -> Routing:
    """Chooses experts from [T, E] router logits, and fills the zeroed `counts`.

    The bias sways the choice, but not the weights. Any [E] gains multiply the final weights.
    """
    scores = logits.sigmoid() if rule.sigmoid else (logits / rule.softmax_temperature).softmax(-1)
    biased_scores = scores + bias
    if rule.pool_size:
        biased_scores = _within_pools(biased_scores, rule)
    chosen = _choose(biased_scores, rule)
    weights = scores.gather(1, chosen)
    if rule.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if gains is not None:
        weights = weights * gains[chosen]
    weights = F.pad(weights * rule.scale, (0, rule.num_shared), value=1.0)

    # From here on, experts are numbered as this rank stores them.
    tokens = len(logits)
    held = torch.arange(len(counts), device=logits.device)
    is_held = (chosen >= rule.held.start) & (chosen < rule.held.stop)
    routed = torch.where(is_held, chosen - rule.held.start, ELSEWHERE)
    shared = held[len(rule.held) :].expand(tokens, -1)
    experts = torch.cat([routed, shared], dim=1).masked_fill(slots[:, None] == NO_SLOT, ELSEWHERE)

    taken = experts.flatten() == held[:, None]  # [held, T * C]
    counts += taken.sum(1)
    pairs = taken.argsort(descending=True, stable=True)[:, :tokens]
    weights = weights.masked_fill(experts == ELSEWHERE, 0)
    return Routing(weights, pairs.int().contiguous(), counts, rule.mean_load(logits))


def _within_pools(biased_scores: Tensor, rule: RoutingRule) -> Tensor:
    """Rules out the experts outside each run's pool. Ties go to the lower number."""
    runs = []
    for run in biased_scores.split(rule.pool_tokens):
        outside = run.amax(0).argsort(descending=True, stable=True)[rule.pool_size :]
        runs.append(run.index_fill(1, outside, -math.inf))
    return torch.cat(runs)


def _choose(biased_scores: Tensor, rule: RoutingRule) -> Tensor:
    """Each token's best experts within its best groups, [T, top_k]. Ties go to the lower number."""
    grouped = biased_scores.view(len(biased_scores), rule.groups, -1)
    if rule.top_groups < rule.groups:
        group_scores = grouped.topk(2).values.sum(-1)
        losers = group_scores.argsort(descending=True, stable=True)[:, rule.top_groups :]
        grouped = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -math.inf)
    return grouped.flatten(1).argsort(descending=True, stable=True)[:, : rule.top_k]


def run_experts(
    x: Tensor, gate_up: Weight, down: Weight, routing: Routing, activation: str = "silu"
) -> ExpertOutputs:
    """Runs each token's chosen feed-forwards.

    x is [T, D], gate_up [held, 2I, D] and down [held, D, I].
    """
    tokens, choices = routing.weights.shape
    results = x.new_zeros(tokens * choices, x.shape[1])
    for expert, count in enumerate(routing.counts.tolist()):
        if count:
            pairs = routing.pairs[expert, :count]
            hidden = gated_linear(x[pairs // choices], gate_up.select(expert), activation)
            results[pairs] = linear(hidden, down.select(expert))
    return ExpertOutputs(results.unflatten(0, (tokens, choices)), routing.weights)
