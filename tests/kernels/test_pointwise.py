"""Placement, norms and the other operations on single tokens, against their twins."""

import math

import pytest
import torch

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.experts import ExpertOutputs
from demask_shard.kernels.gemma_norms import LayerEndWeights
from demask_shard.running.packing import pack
from demask_shard.step.pages import NO_SLOT, PAGE_SIZE
from tests.kernels.support import PAGES, assert_close, mixed_batch, mixed_inputs
from tests.support.engines import on_device, segment


def test_place_tokens():
    actual, expected = cuda.place_tokens(mixed_inputs()), mixed_batch()
    for name in TokenBatch._fields[1:]:
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist(), name
    assert expected.slots[-4:].tolist() == [
        15 * PAGE_SIZE + 88 % PAGE_SIZE,
        NO_SLOT,
        NO_SLOT,
        NO_SLOT,
    ]
    assert expected.visible_from[-17:-3].tolist() == [55] * 7 + [62] * 7
    assert expected.visible_to[-17:-3].tolist() == [82] * 7 + [89] * 7


def test_place_tokens_of_more_segments_than_one_round_takes():
    inputs = on_device(
        pack([segment(number % 30, [0] * (1 + number % 2), [number]) for number in range(300)])
    )
    assert torch.equal(cuda.place_tokens(inputs).slots, reference.place_tokens(inputs).slots)


@pytest.mark.parametrize("smoothing", [False, True])
def test_blend_inputs(dtype, smoothing):
    batch = mixed_batch()
    embedded, mask = torch.randn(len(batch.slots), 96, dtype=dtype), torch.randn(96, dtype=dtype)
    kept = torch.full((PAGES * PAGE_SIZE, 96), math.nan, dtype=dtype)
    kept[batch.slots[batch.inputs.smoothing > 0]] = torch.randn(96, dtype=dtype)
    arguments = (embedded, mask, kept if smoothing else None, batch)
    assert_close(cuda.blend_inputs(*arguments), reference.blend_inputs(*arguments))


@pytest.mark.parametrize("width", [96, 2048])
def test_add_rms_norm(dtype, width):
    update, residual = torch.randn(2, 5, width, dtype=dtype)
    weight, twin_residual = torch.randn(width, dtype=dtype), residual.clone()
    expected = reference.add_rms_norm(update, twin_residual, weight, 0.1)
    assert_close(cuda.add_rms_norm(update, residual, weight, 0.1), expected)
    assert torch.equal(residual, twin_residual)
    alone = reference.add_rms_norm(update, None, weight, 0.1)
    assert_close(cuda.add_rms_norm(update, None, weight, 0.1), alone)


@pytest.mark.parametrize("width", [96, 2048])
def test_experts_outputs_add_up_alone_or_in_the_norm_whatever_those_of_weight_zero_hold(
    dtype, width
):
    outputs = ExpertOutputs(torch.randn(5, 3, width, dtype=dtype), torch.randn(5, 3))
    outputs.results[1:3, 2], outputs.weights[1:3, 2] = math.nan, 0
    assert_close(cuda.sum_experts(outputs), reference.sum_experts(outputs))
    residual, weight = torch.randn(5, width, dtype=dtype), torch.randn(width, dtype=dtype)
    twin_residual = residual.clone()
    expected = reference.add_rms_norm(outputs, twin_residual, weight, 0.1)
    assert_close(cuda.add_rms_norm(outputs, residual, weight, 0.1), expected)
    assert_close(residual, twin_residual)


@pytest.mark.parametrize("width", [96, 2816])
def test_norm_before_feed_forwards(dtype, width):
    attended, states = torch.randn(2, 5, width, dtype=dtype)
    weight, *input_norms = torch.randn(4, width, dtype=dtype)
    arguments = (weight, tuple(input_norms), 0.1)
    twin_states = states.clone()
    expected = reference.norm_before_feed_forwards(attended, twin_states, *arguments)
    inputs = cuda.norm_before_feed_forwards(attended, states, *arguments)
    assert_close(torch.stack(inputs), torch.stack(expected))
    assert_close(states, twin_states)


@pytest.mark.parametrize("width", [96, 2816])
@pytest.mark.parametrize("is_summed", [False, True], ids=["one rank", "after an all-reduce"])
def test_norm_after_feed_forwards(dtype, width, is_summed):
    dense, states = torch.randn(2, 5, width, dtype=dtype)
    experts = ExpertOutputs(torch.randn(5, 3, width, dtype=dtype), torch.randn(5, 3))
    if is_summed:
        experts = reference.sum_experts(experts)
    scalars = torch.tensor([[0.5], [1.5]], dtype=dtype)
    weights = LayerEndWeights(*torch.randn(3, width, dtype=dtype), *scalars)
    in_canvas = torch.tensor([False, True, True, False, True])[:, None]
    twin_states = states.clone()
    reference.norm_after_feed_forwards(dense, experts, twin_states, in_canvas, weights, 0.1)
    cuda.norm_after_feed_forwards(dense, experts, states, in_canvas, weights, 0.1)
    assert_close(states, twin_states)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_gate(dtype, activation):
    gate_up = torch.randn(3, 2 * 1100, dtype=dtype)
    assert_close(
        cuda.pointwise.gate(gate_up.clone(), activation),
        reference.pointwise.gate(gate_up, activation),
    )
