"""8-bit expert weights."""

import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels.weights import quantize
from demask_shard.models.loading.checkpoint import Checkpoint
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


@pytest.mark.parametrize("name", ["llada2", "llada_moe", "llada_moe_fused"])
def test_only_the_experts_shrink_and_the_logits_stay_close(name):
    wide, narrow = (load(name, quantization=quantization) for quantization in ("none", "fp8"))
    matrices = [
        matrix.values for moe in wide.model.expert_layers for matrix in (moe.gate_up, moe.down)
    ]
    # A scale per row is taken off the saving.
    saved = sum(3 * matrix.numel() - 4 * matrix[..., 0].numel() for matrix in matrices)
    assert wide.weight_bytes - narrow.weight_bytes == saved

    assert wide.digest != narrow.digest  # so routers do not mix them

    expected, actual = (logits_of(each.model, random_prompt(64), 32) for each in (wide, narrow))
    assert 0 < ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1


def test_a_model_without_experts_is_refused():
    with pytest.raises(
        StartupError, match="--quantization fp8 applies to experts, and llada has none"
    ):
        load("llada", quantization="fp8")


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
def test_the_demo_model_loses_at_most_a_point(demo, tp):
    with Stack(quantization="fp8", tp=tp) as stack:
        assert "with fp8 experts" in stack.shard.log
        accuracy = asyncio.run(score(stack.address)).accuracy
    assert accuracy >= asyncio.run(score(demo.address)).accuracy - 0.01
