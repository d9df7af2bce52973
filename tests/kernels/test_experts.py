"""Routing and the experts' products, against their twins and themselves in other batches."""

import math
from dataclasses import replace

import pytest
import torch

from demask_shard.engine.tuning import PERSISTENT_INPUTS
from demask_shard.kernels import cuda, reference
from demask_shard.kernels.cuda.experts import grouped_product
from demask_shard.kernels.cuda.tiles import PersistentTile, Tile
from demask_shard.kernels.experts import Routing, RoutingRule
from demask_shard.kernels.weights import Weight, WeightFormat, multiplies_in_fp8, quantize
from demask_shard.step.pages import NO_SLOT
from tests.kernels.support import assert_close, gpu, held_as, persistent, skip_packed_float32
from tests.support.matrices import rough_matrix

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
            softmax_temperature=3.0,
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
        ("odd sizes, partly held", 5, 512, 128),
        *(pytest.param("llada2", tokens, 2048, 512, marks=gpu) for tokens in (32, 256, 2048, 8192)),
    ],
)
@pytest.mark.parametrize("format", WeightFormat)
def test_run_experts(dtype, name, tokens, width, expert_size, format):
    skip_packed_float32(format, dtype)
    routing = route(reference, *routing_inputs(name, tokens))
    held = len(routing.counts)
    x = torch.randn(tokens, width, dtype=dtype)
    gate_up = torch.randn(held, 2 * expert_size, width, dtype=dtype) / math.sqrt(width)
    down = torch.randn(held, width, expert_size, dtype=dtype)
    matrices = [held_as(format, each) for each in (gate_up, down)]
    actual, expected = (
        reference.sum_experts(kernels.run_experts(x, *matrices, routing))
        for kernels in (cuda, reference)
    )
    if multiplies_in_fp8(x, matrices[0]):
        # A last bit of a hidden value can decide its rounding to FP8, whose steps are 6 to 12%.
        assert (actual - expected).float().norm() < 0.03 * expected.float().norm()
    else:
        assert_close(actual, expected)


@gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_product_in_fp8_equals_its_twins(dtype):
    routing = route(reference, *routing_inputs("softmax", 40))
    hidden = torch.randn(160, 704, dtype=dtype) * torch.logspace(-3, 1, 160, dtype=dtype)[:, None]
    down = held_as(WeightFormat.FP8_ROWS, torch.randn(16, 200, 704, dtype=dtype))
    actual = grouped_product(hidden, down, routing, gated=False)
    rounded = Weight(*quantize(hidden)).read(torch.float32)
    for expert in routing.counts.nonzero().flatten().tolist():
        pairs = routing.pairs[expert, : routing.counts[expert]]
        expected = rounded[pairs] @ down.select(expert).read(torch.float32).T
        assert_close(actual[pairs], expected.to(dtype))


@gpu
@pytest.mark.parametrize("format", WeightFormat)
def test_a_token_gets_the_same_bits_from_its_experts_under_every_tile(format):
    logits, bias, rule, _ = routing_inputs("llada2", 8192)
    slots = torch.arange(8192, dtype=torch.int32)
    x = torch.randn(8192, 2048, dtype=torch.bfloat16)
    weights = [
        held_as(format, torch.randn(257, *shape, dtype=torch.bfloat16) / 30)
        for shape in ((1024, 2048), (2048, 512))
    ]

    def first_tokens(count):
        routing = route(cuda, logits[:count], bias, rule, slots[:count])
        return cuda.run_experts(x[:count], *weights, routing).results

    whole = first_tokens(8192)
    assert not [
        count
        for count in (1, 32, 256, 640, 1024, 2048)
        if not torch.equal(first_tokens(count), whole[:count])
    ]


@gpu
@persistent
@pytest.mark.parametrize("format", WeightFormat)
@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "gated"),
    [("llada2", 384, 704, True), ("odd sizes, partly held", 704, 200, False)],
)
def test_the_persistent_kernel_gives_the_portable_ones_bits(name, inputs, outputs, gated, format):
    _, rule = RULES[name]
    shape = (len(rule.held) + rule.num_shared, 2 * outputs if gated else outputs, inputs)
    dtype = torch.float16 if format is WeightFormat.PLAIN else torch.bfloat16
    matrices = held_as(format, torch.randn(shape, dtype=dtype) / 20)
    tiles = [PersistentTile(128, size) for size in PERSISTENT_INPUTS[format]]
    # With two tokens, both are padding and there is no task at all.
    for tokens in (2, 3, 100, 2, 1500, 5000):
        routing = route(cuda, *routing_inputs(name, tokens))
        x = torch.randn(tokens if gated else routing.weights.numel(), inputs, dtype=dtype)
        expected, *results = (
            grouped_product(x, matrices, routing, gated, "gelu", tile)
            for tile in (Tile(64, 64, 128, 4, 2), *tiles)
        )
        computed = routing.weights.flatten() != 0
        for actual in results:
            assert torch.equal(actual[computed], expected[computed]), tokens


@gpu
def test_a_packed_product_has_no_race():
    """Without `_await_dot`, Triton 3.6 gets this shape and tile wrong now and then on an H100."""
    routing = route(cuda, *routing_inputs("llada2", 16384))
    down = held_as(WeightFormat.PACKED, torch.randn(257, 2816, 704, dtype=torch.bfloat16))
    hidden = torch.randn(routing.weights.numel(), 704, dtype=torch.bfloat16)
    computed = routing.weights.flatten() != 0
    expected = grouped_product(hidden, down, routing, gated=False)[computed]
    for _ in range(100):
        actual = grouped_product(hidden, down, routing, gated=False, tile=Tile(128, 128, 64, 4, 3))
        assert torch.equal(actual[computed], expected)


@pytest.mark.parametrize("inputs", [64, 384, 2048])
def test_packed_products_are_as_close_to_float64_as_plain_ones(dtype, inputs):
    skip_packed_float32(WeightFormat.PACKED, dtype)
    matrix = rough_matrix(96, inputs, seed=inputs).to(torch.empty(0).device)
    x = torch.randn(8, inputs, dtype=dtype)
    pairs = torch.arange(8, dtype=torch.int32)[None]
    routing = Routing(torch.ones(8, 1), pairs, torch.tensor([8], dtype=torch.int32), mean_load=8)
    exact = x.double() @ matrix.double().T
    # Rows differ in size by many powers of ten, so each is measured against its own norm.
    norms = matrix.double().norm(dim=1).clamp_min(1e-30)

    def error(weight):
        return ((grouped_product(x, weight, routing, gated=False) - exact) / norms).norm()

    packed = held_as(WeightFormat.PACKED, matrix[None])
    assert packed.format is WeightFormat.PACKED
    # The interpreter's plain sum is NumPy's, whose order errs less than any kernel's.
    allowance = 1.01 if x.is_cuda else 3
    assert error(packed) <= allowance * error(Weight(matrix[None].to(dtype)))
