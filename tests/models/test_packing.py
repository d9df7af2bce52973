"""Weights in 12 bits."""

import math
import shutil
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels import kernels_for
from demask_shard.kernels.packing import error_bound, pack
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.models.layers import linear
from demask_shard.models.layers.linear import Matrix
from demask_shard.models.loading.checkpoint import DEMO_MODEL, Checkpoint
from tests.support.checkpoints import edit_weights
from tests.support.matrices import rough_matrix
from tests.support.servers import Stack, run_demask, user

PACKED = {"device": "cpu", "dtype": "bfloat16", "pack_weights": True}
INPUTS = st.sampled_from([64, 128, 192, 256, 768])


def load(folder, **options):
    return load_model(Checkpoint(str(folder)), 1, EngineOptions(**PACKED | options))


def matrices_of(loaded):
    return [each for layer in loaded.model.expert_layers for each in (layer.gate_up, layer.down)]


@given(seed=st.integers(0, 1000), inputs=INPUTS, largest=st.integers(0, 254))
def test_every_weight_within_14_doublings_of_its_rows_largest_keeps_every_bit(
    seed, inputs, largest
):
    generator = torch.Generator().manual_seed(seed)
    sign, below, mantissa = (
        torch.randint(count, (5, inputs), generator=generator) for count in (2, 15, 128)
    )
    bits = sign << 15 | (largest - below).clamp_min(0) << 7 | mantissa
    matrix = bits.to(torch.int16).view(torch.bfloat16)
    packed = Weight(*pack(matrix))
    assert packed.values.nbytes == matrix.nbytes * 3 // 4
    assert torch.equal(packed.read(torch.bfloat16).view(torch.int16), matrix.view(torch.int16))


@given(seed=st.integers(0, 1000), inputs=INPUTS, outlier=st.sampled_from([1, 1e4, 1e6, math.inf]))
def test_a_row_is_within_the_bound_or_else_marked(seed, inputs, outlier):
    matrix = rough_matrix(12, inputs, seed)
    matrix[2, 5] = outlier
    packed = Weight(*pack(matrix))
    errors = (packed.read(torch.float64) - matrix).norm(dim=1)
    is_within = errors <= 1.001 * error_bound(inputs) * matrix.double().norm(dim=1)
    assert torch.equal(is_within, ~packed.scales.isnan())
    assert packed.is_badly_packed() != is_within.all()


def test_packed_experts_are_the_same_model_in_fewer_bytes():
    plain, packed = load(DEMO_MODEL, pack_weights=False), load(DEMO_MODEL)
    assert packed.digest == plain.digest
    assert packed.weight_bytes < plain.weight_bytes
    for wide, narrow in zip(matrices_of(plain), matrices_of(packed), strict=True):
        assert narrow.format is WeightFormat.PACKED
        errors = (narrow.read(torch.float32) - wide.values).norm(dim=-1)
        bound = error_bound(wide.shape[-1])
        assert (errors <= bound * wide.values.float().norm(dim=-1)).all()


@pytest.fixture
def with_an_outlier(tmp_path):
    """One row of the last routed expert of the second layer cannot be packed."""
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model")

    def plant(tensors):
        row = tensors["model.layers.1.mlp.experts.7.up_proj.weight"][3]
        row[:] = 3 * 2.0**-24
        row[0] = 0.5

    edit_weights(folder, plant)
    return folder


def test_a_matrix_that_packing_would_change_stays_at_16_bits(with_an_outlier):
    first, *others = matrices_of(load(with_an_outlier))
    assert torch.equal(
        first.values, matrices_of(load(with_an_outlier, pack_weights=False))[0].values
    )
    assert {each.format for each in others} == {WeightFormat.PACKED}
    assert not any(each.is_badly_packed() for each in others)


@pytest.mark.slow
def test_all_ranks_read_again_if_one_of_them_must(with_an_outlier):
    with Stack(model=str(with_an_outlier), tp=2, ep=2, **PACKED) as stack:
        assert "would change 1 matrices" in stack.shard.log
        assert stack.client.generate(user("Sort 42, 7, 93")).text == "7, 42, 93"


def test_packing_another_dtype_is_refused():
    with pytest.raises(StartupError, match="--pack-weights needs --dtype bfloat16"):
        load(DEMO_MODEL, dtype="float16")


def test_a_cpu_packs_only_when_asked():
    formats = {each.format for each in matrices_of(load(DEMO_MODEL, pack_weights=None))}
    assert formats == {WeightFormat.PLAIN}


@given(seed=st.integers(0, 1000), inputs=INPUTS)
def test_a_dense_matrix_and_its_packed_copy_hold_the_same_values(seed, inputs):
    matrix = Matrix(Weight(rough_matrix(12, inputs, seed)))
    with patch.object(linear, "PACKED_AT_ONCE", 5 * inputs):
        matrix.make_packed_copy(kernels_for(torch.device("cpu")))
    small, large = matrix.for_rows(1), matrix.for_rows(1000)
    assert (small.format, large.format) == (WeightFormat.PACKED, WeightFormat.PLAIN)
    assert torch.equal(small.read(torch.float32), large.read(torch.float32))


def test_a_dense_matrix_that_packing_would_change_gets_no_copy():
    values = torch.ones(3, 256, dtype=torch.bfloat16)
    values[2, 1:] = 3 * 2.0**-23
    matrix = Matrix(Weight(values.clone()))
    matrix.make_packed_copy(kernels_for(torch.device("cpu")))
    assert matrix.packed_copy is None
    assert torch.equal(matrix.weight.values, values)


@pytest.mark.slow
def test_trained_matrices_stay_within_the_bound_and_multiply_as_exactly_as_plain_ones():
    try:
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {error}")
    matrices = [matrix for name, matrix in load_file(path).items() if ".mlp." in name]
    assert len(matrices) == 90
    for matrix in matrices:
        packed = Weight(*pack(matrix))
        assert not packed.is_badly_packed()
        x = torch.randn(8, matrix.shape[1], generator=torch.Generator().manual_seed(0))
        exact = x.double() @ matrix.double().T
        plain_error = (x @ matrix.float().T - exact).norm()
        assert (x @ packed.read(torch.float32).T - exact).norm() < 1.05 * plain_error


def test_tuning_without_a_gpu_is_refused():
    result = run_demask("tune", environment={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert b"needs a GPU" in result.stderr
