"""Routing and the experts' products, against their twins and themselves in other batches."""

import math
from dataclasses import replace

import pytest
import torch

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.experts import RoutingRule
from demask_shard.kernels.weights import Weight, quantize
from demask_shard.step.pages import NO_SLOT
from tests.kernels.support import assert_close, gpu

RULES = {
    "llada2": (
        256,
        RoutingRule(
            top_k=8,
            sigmoid=True,
            groups=8,
            top_groups=4,
            normalize=True,
            scale=2.5,
            num_shared=1,
            held=range(256),
        ),
    ),
    "softmax": (
        16,
        RoutingRule(
            top_k=4,
            sigmoid=False,
            groups=1,
            top_groups=1,
            normalize=False,
            scale=1.0,
            num_shared=0,
            held=range(16),
        ),
    ),
    "odd sizes, partly held": (
        18,
        RoutingRule(
            top_k=3,
            sigmoid=True,
            groups=3,
            top_groups=2,
            normalize=True,
            scale=1.5,
            num_shared=2,
            held=range(6, 12),
        ),
    ),
}


def route(kernels, logits, bias, rule, slots):
    return kernels.route(
        logits, bias, rule, slots, torch.zeros(len(rule.held) + rule.num_shared, dtype=torch.int32)
    )


def routing_inputs(name, tokens):
    experts, rule = RULES[name]
    slots = torch.arange(tokens, dtype=torch.int32)
    slots[-2:] = NO_SLOT
    return torch.randn(tokens, experts), torch.randn(experts) * 0.2 - 1, rule, slots


@pytest.mark.parametrize("name", RULES)
def test_route(name):
    inputs = routing_inputs(name, tokens=24)
    actual, expected = route(cuda, *inputs), route(reference, *inputs)
    assert_close(actual.weights, expected.weights)
    assert torch.equal(actual.counts, expected.counts)
    for pairs, twin_pairs, count in zip(actual.pairs, expected.pairs, expected.counts, strict=True):
        assert sorted(pairs[:count].tolist()) == twin_pairs[:count].tolist()


@pytest.mark.parametrize(("experts", "pool_tokens"), [(256, 32), (18, 5), (16, 40)])
def test_route_within_pools_and_with_gains(experts, pool_tokens):
    rule = replace(RULES["llada2"][1], top_k=3, groups=1, top_groups=1, held=range(4, 16))
    rule = replace(rule, pool_size=7, pool_tokens=pool_tokens)
    slots = torch.arange(2 * pool_tokens + 3, dtype=torch.int32)
    slots[-3:] = NO_SLOT
    # Whole numbers tie often.
    logits, bias = torch.randn(len(slots), experts).round(), torch.randn(experts).round() / 8
    logits[-3:] = math.nan
    gains = torch.rand(experts)
    actual, expected = (
        kernels.route(logits, bias, rule, slots, torch.zeros(13, dtype=torch.int32), gains)
        for kernels in (cuda, reference)
    )
    assert_close(actual.weights, expected.weights)
    assert torch.equal(actual.counts, expected.counts)


def test_experts_with_gelu(dtype):
    routing = route(reference, *routing_inputs("softmax", tokens=9))
    x = torch.randn(9, 64, dtype=dtype)
    gate_up, down = torch.randn(16, 64, 64, dtype=dtype) / 8, torch.randn(16, 64, 32, dtype=dtype)
    actual, expected = (
        kernels.run_experts(x, Weight(gate_up), Weight(down), routing, "gelu")
        for kernels in (cuda, reference)
    )
    assert_close(reference.sum_experts(actual), reference.sum_experts(expected))


def test_a_nan_token_still_routes_to_distinct_real_experts():
    logits, bias, rule, slots = routing_inputs("llada2", tokens=3)
    routing = route(cuda, logits.fill_(math.nan), bias, rule, slots)
    assert routing.counts.sum() == rule.top_k + rule.num_shared
    assert routing.counts.max() == 1
    assert routing.weights[0, : rule.top_k].isnan().all()


@pytest.mark.parametrize(
    ("name", "tokens", "width", "expert_size"),
    [
        ("softmax", 280, 64, 32),
        ("odd sizes, partly held", 21, 80, 48),
        *(pytest.param("llada2", tokens, 2048, 512, marks=gpu) for tokens in (32, 256, 2048, 8192)),
    ],
)
@pytest.mark.parametrize("fp8", [False, True], ids=["wide", "fp8"])
def test_run_experts(dtype, name, tokens, width, expert_size, fp8):
    routing = route(reference, *routing_inputs(name, tokens))
    held = len(routing.counts)
    x = torch.randn(tokens, width, dtype=dtype)
    gate_up = torch.randn(held, 2 * expert_size, width, dtype=dtype) / math.sqrt(width)
    down = torch.randn(held, width, expert_size, dtype=dtype)
    matrices = [Weight(*quantize(each)) if fp8 else Weight(each) for each in (gate_up, down)]
    actual, expected = (
        cuda.run_experts(x, *matrices, routing),
        reference.run_experts(x, *matrices, routing),
    )
    assert_close(reference.sum_experts(actual), reference.sum_experts(expected))


@gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["wide", "fp8"])
def test_a_token_gets_the_same_bits_from_its_experts_under_every_tile(fp8):
    logits, bias, rule, _ = routing_inputs("llada2", 8192)
    slots = torch.arange(8192, dtype=torch.int32)
    x = torch.randn(8192, 2048, dtype=torch.bfloat16)
    matrices = [
        torch.randn(257, *shape, dtype=torch.bfloat16) / 30 for shape in ((1024, 2048), (2048, 512))
    ]
    weights = [Weight(*quantize(each)) if fp8 else Weight(each) for each in matrices]

    def first_tokens(count):
        routing = route(cuda, logits[:count], bias, rule, slots[:count])
        return cuda.run_experts(x[:count], *weights, routing).results

    whole = first_tokens(8192)
    assert not [
        count
        for count in (1, 32, 256, 640, 1024, 2048)
        if not torch.equal(first_tokens(count), whole[:count])
    ]
