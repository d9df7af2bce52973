"""Weights in 8 bits."""

import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels.weights import Weight, quantize
from demask_shard.models.loading.checkpoint import DEMO_MODEL, Checkpoint
from demask_shard.models.loading.parts import Part, matrices_of
from demo.evaluate import score
from tests.support.checkpoints import DATA, MASK, random_prompt
from tests.support.engines import logits_of
from tests.support.servers import Stack


def load(name, **options):
    return load_model(Checkpoint(str(DATA / name)), MASK, EngineOptions(device="cpu", **options))


@given(seed=st.integers(0, 1000), exponents=st.lists(st.integers(-30, 30), min_size=1, max_size=5))
def test_each_weight_is_rounded_to_four_bits_whatever_the_size_of_its_row(seed, exponents):
    matrix = torch.randn(len(exponents) + 1, 64, generator=torch.Generator().manual_seed(seed))
    matrix = (
        matrix * torch.tensor([0, *(10.0**exponent for exponent in exponents)])[:, None]
    ).bfloat16()
    values, scales = quantize(matrix)
    error, size = (values.float() * scales[:, None] - matrix).abs(), matrix.float().abs()
    assert (error <= size / 15.9 + size.amax(1, keepdim=True) * 1e-5).all()


@pytest.mark.parametrize("name", ["llada2", "llada_moe", "llada_moe_fused", "llada", "sdar"])
def test_only_the_layers_matrices_are_rounded(name):
    wide, narrow = (load(name, quantization=quantization) for quantization in ("none", "fp8"))
    matrices = [stored for part in Part for stored in matrices_of(part, wide.layout)]
    rounded = [
        copy
        for copy in narrow.model.weight_copies(narrow.layout)
        if copy.destination.scales is not None
    ]
    assert {copy.stored.name for copy in rounded} == {stored.name for stored in matrices}
    # A scale per row is taken off the saving.
    saved = sum(3 * weight.values.numel() - 4 * len(weight.values) for weight, _ in rounded)
    assert wide.weight_bytes - narrow.weight_bytes == saved

    assert wide.digest != narrow.digest  # so routers do not mix them

    rounded_names = {stored.name for stored in matrices}
    for weight, stored in wide.model.weight_copies(wide.layout):
        if stored.name in rounded_names:
            weight.write(Weight(*quantize(weight.values)).read(torch.float32))
    expected, actual = (logits_of(each.model, random_prompt(64), 32) for each in (wide, narrow))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_trained_models_logits_stay_close(dtype):
    def logits(quantization):
        options = EngineOptions(device="cpu", dtype=dtype, quantization=quantization)
        return logits_of(
            load_model(Checkpoint(str(DEMO_MODEL)), 1, options).model, random_prompt(64), 32
        )

    expected, actual = logits("none"), logits("fp8")
    assert 0 < ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"tp": 1}, {"tp": 2, "ep": 2}], ids=["one rank", "two ranks"])
def test_the_demo_model_loses_at_most_a_point(demo, flags):
    with Stack(quantization="fp8", **flags) as stack:
        assert "with fp8 layers" in stack.shard.log
        accuracy = asyncio.run(score(stack.address)).accuracy
    assert accuracy >= asyncio.run(score(demo.address)).accuracy - 0.01
