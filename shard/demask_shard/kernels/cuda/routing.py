"""Expert routing. Each token appends itself to its experts' lists, so no sort is needed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demask_shard.kernels.cuda.dependent_launch import USE_PDL, await_inputs
from demask_shard.kernels.experts import Routing, RoutingRule

POOL_TOKEN_TILE = 32


def route(
    logits: Tensor,
    bias: Tensor,
    rule: RoutingRule,
    slots: Tensor,
    counts: Tensor,
    gains: Tensor | None = None,
) -> Routing:
    tokens, experts = logits.shape
    choices = rule.top_k + rule.num_shared
    group_size = experts // rule.groups
    weights = logits.new_empty(tokens, choices)
    pairs = torch.empty(len(counts), tokens, dtype=torch.int32, device=logits.device)
    if rule.pool_size:
        bias = _pool_biases(logits, bias, rule)
    _route[(tokens,)](
        logits, bias, gains, slots, weights, pairs, counts, rule.scale, rule.softmax_temperature,
        GROUPS=rule.groups, GROUP_SIZE=group_size, TOP_GROUPS=rule.top_groups, TOP_K=rule.top_k,
        CHOICES=choices, SIGMOID=rule.sigmoid, NORMALIZE=rule.normalize, FIRST_HELD=rule.held.start,
        HELD=len(rule.held), PADDED_GROUPS=triton.next_power_of_2(rule.groups),
        PADDED_SIZE=triton.next_power_of_2(group_size), POOL_TOKENS=rule.pool_tokens,
        PADDED_CHOICES=triton.next_power_of_2(choices), num_warps=1, launch_pdl=USE_PDL,
    )  # fmt: skip
    return Routing(weights, pairs, counts, rule.mean_load(logits))


def _pool_biases(logits: Tensor, bias: Tensor, rule: RoutingRule) -> Tensor:
    """The bias for each run of tokens, [runs, E], with minus infinity outside the run's pool."""
    assert rule.sigmoid
    tokens, experts = logits.shape
    biases = bias.new_empty(triton.cdiv(tokens, rule.pool_tokens), experts)
    _choose_pool[(len(biases),)](
        logits, bias, biases, tokens,
        EXPERTS=experts, PADDED=triton.next_power_of_2(experts), POOL_SIZE=rule.pool_size,
        POOL_TOKENS=rule.pool_tokens, TOKEN_TILE=POOL_TOKEN_TILE, num_warps=8, launch_pdl=USE_PDL,
    )  # fmt: skip
    return biases


@triton.jit(do_not_specialize=["tokens"])
def _choose_pool(
    logits: tl.tensor, bias: tl.tensor, biases: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, POOL_SIZE: tl.constexpr,
    POOL_TOKENS: tl.constexpr, TOKEN_TILE: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0)
    end = tl.minimum((run + 1) * POOL_TOKENS, tokens)
    expert = tl.arange(0, PADDED)
    real = expert < EXPERTS
    own_bias = tl.load(bias + expert, real, 0.0)
    await_inputs()

    vote = tl.full([PADDED], -float("inf"), tl.float32)
    for offset in range(0, POOL_TOKENS, TOKEN_TILE):
        token = (run * POOL_TOKENS + offset + tl.arange(0, TOKEN_TILE))[:, None]
        votes = (token < end) & real[None, :]
        score = tl.sigmoid(tl.load(logits + token * EXPERTS + expert[None, :], votes, 0.0))
        # A NaN token must leave a pool of the full size.
        biased_score = tl.where(score == score, score, 0.0) + own_bias[None, :]
        vote = tl.maximum(vote, tl.max(tl.where(votes, biased_score, -float("inf")), 0))

    rival_vote, rival = vote[None, :], expert[None, :]
    wins_tie = (rival_vote == vote[:, None]) & (rival < expert[:, None])
    rivals_ahead = tl.sum(((rival_vote > vote[:, None]) | wins_tie).to(tl.int32), 1)
    pool_bias = tl.where(rivals_ahead < POOL_SIZE, own_bias, -float("inf"))
    tl.store(biases + run * EXPERTS + expert, pool_bias, real)


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, gains: tl.tensor, slots: tl.tensor, weights: tl.tensor,
    pairs: tl.tensor, counts: tl.tensor, scale: float, temperature: float,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, FIRST_HELD: tl.constexpr,
    HELD: tl.constexpr, PADDED_GROUPS: tl.constexpr, PADDED_SIZE: tl.constexpr,
    PADDED_CHOICES: tl.constexpr, POOL_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, tokens = tl.program_id(0), tl.num_programs(0)
    choice = tl.arange(0, PADDED_CHOICES)  # those past TOP_K are the shared experts
    pair = token * CHOICES + choice
    padding = tl.load(slots + token) < 0
    await_inputs()
    if padding:
        tl.store(weights + pair, 0.0, choice < CHOICES)
        return

    group = tl.arange(0, PADDED_GROUPS)[:, None]
    member = tl.arange(0, PADDED_SIZE)[None, :]
    real = (group < GROUPS) & (member < GROUP_SIZE)
    expert = tl.where(real, group * GROUP_SIZE + member, GROUPS * GROUP_SIZE)
    logit = tl.load(logits + token * GROUPS * GROUP_SIZE + expert, real, -float("inf"))
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp((logit - tl.max(logit)) / temperature)
        score /= tl.sum(score)

    if POOL_TOKENS:
        bias += token // POOL_TOKENS * GROUPS * GROUP_SIZE
    # A NaN token must still choose distinct, real experts.
    # Its weights stay NaN, so its request fails later.
    biased_score = score + tl.load(bias + expert, real, 0.0)
    biased_score = tl.where(biased_score == biased_score, biased_score, 0.0)
    biased_score = tl.where(real, biased_score, -float("inf"))
    if TOP_GROUPS < GROUPS:
        in_best_group = _best_groups(biased_score, group, member, TOP_GROUPS)
        biased_score = tl.where(in_best_group, biased_score, -float("inf"))

    chosen = HELD + choice - TOP_K
    weight = tl.zeros([PADDED_CHOICES], tl.float32)
    for k in tl.static_range(TOP_K):
        best = tl.min(tl.where(biased_score == tl.max(biased_score), expert, GROUPS * GROUP_SIZE))
        chosen = tl.where(choice == k, best - FIRST_HELD, chosen)
        weight = tl.where(choice == k, tl.sum(tl.where(expert == best, score, 0.0)), weight)
        biased_score = tl.where(expert == best, -float("inf"), biased_score)
    if NORMALIZE:
        weight /= tl.sum(weight) + 1e-20
    if gains is not None:
        weight *= tl.load(gains + FIRST_HELD + chosen, choice < TOP_K, 1.0)
    weight = tl.where(choice < TOP_K, weight * scale, 1.0)

    here = tl.where(choice < TOP_K, (chosen >= 0) & (chosen < HELD), choice < CHOICES)
    tl.store(weights + pair, tl.where(here, weight, 0.0), choice < CHOICES)
    # The order within an expert's list varies from run to run, but a token's product does not
    # depend on it.
    place = tl.atomic_add(counts + chosen, 1, here, sem="relaxed")
    tl.store(pairs + chosen * tokens + place, pair, here)


@triton.jit
def _best_groups(
    biased_score: tl.tensor, group: tl.tensor, member: tl.tensor, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Marks, as [groups, 1], the groups whose two best experts add up to the most."""
    first, first_at = tl.max(biased_score, 1, return_indices=True, keep_dims=True)
    second = tl.max(tl.where(member == first_at, -float("inf"), biased_score), 1, keep_dims=True)
    score = first + second
    rival_score, rival = tl.trans(score), tl.trans(group)
    ahead = (rival_score > score) | ((rival_score == score) & (rival < group))
    return tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS
