"""Dense products, against their twins and against themselves in other batches."""

from functools import partial

import pytest
import torch

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.weights import Weight, WeightFormat, multiplies_in_fp8
from tests.kernels.support import assert_close, assert_same_bits, gpu, held_as, skip_packed_float32


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(7, 128, 24), (70, 100, 66), (3, 576, 70), pytest.param(600, 64, 80, marks=gpu)],
)
@pytest.mark.parametrize("format", WeightFormat)
def test_linear(dtype, tokens, inputs, outputs, format):
    skip_packed_float32(format, dtype)
    x = torch.randn(tokens, 2 * inputs, dtype=dtype)[:, :inputs]  # as `gate` leaves it
    weight = held_as(format, torch.randn(1, outputs, inputs, dtype=dtype) / 8).select(0)
    assert_close(cuda.linear(x, weight), reference.linear(x, weight))
    for activation in ("silu", "gelu"):
        expected = reference.gated_linear(x, weight, activation)
        assert_close(cuda.gated_linear(x, weight, activation), expected)
    if not multiplies_in_fp8(x, weight):  # Only routers and heads need it, and none is in FP8.
        assert_close(cuda.linear_float32(x, weight), reference.linear_float32(x, weight))


@pytest.mark.parametrize(("ids", "width"), [(700, 48), pytest.param(157184, 2048, marks=gpu)])
def test_expected_embeddings(dtype, ids, width):
    probabilities, embedding = (
        torch.randn(70, ids).softmax(1).to(dtype),
        torch.randn(ids, width, dtype=dtype),
    )
    mixed = cuda.expected_embeddings(probabilities, embedding)
    assert_close(mixed, reference.expected_embeddings(probabilities, embedding))
    assert_same_bits(cuda.expected_embeddings(probabilities[37:40], embedding), mixed[37:40])


# As (outputs, inputs): LLaDA2.0-mini, LLaDA-8B, SDAR-4B, SmolLM2, their halves on two ranks, and
# tiny and odd ones.
SHAPES = [
    (3072, 2048), (2048, 2048), (256, 2048), (10240, 2048), (2048, 5120), (157184, 2048),
    (1536, 2048), (2048, 1024), (12288, 4096), (4096, 12288), (6144, 2560), (2560, 9728),
    (960, 576), (576, 1536), (64, 2048), (16, 2048),
    (128, 64), (8, 64), (512, 128), (200, 264), (50257, 768), (18, 100),
]  # fmt: skip
BATCH_SIZES = [
    1,
    2,
    3,
    8,
    17,
    31,
    32,
    33,
    64,
    96,
    128,
    192,
    256,
    384,
    500,
    640,
    1024,
    1408,
    2304,
    4096,
    5003,
]


@gpu
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_a_row_gets_the_same_bits_in_a_batch_of_any_size(precision, outputs, inputs):
    cuda.fix_cublas_summation_order()
    weight = Weight(torch.randn(outputs, inputs, dtype=precision))
    x = torch.randn(8192, inputs, dtype=precision)
    for product in (cuda.linear, cuda.linear_float32):
        whole = product(x, weight)
        differing = [
            size
            for size in BATCH_SIZES
            if not torch.equal(product(x[-size:].clone(), weight), whole[-size:])
        ]
        assert not differing, product.__name__


@gpu
@pytest.mark.parametrize("format", WeightFormat)
@pytest.mark.parametrize(("outputs", "inputs"), [(3072, 2048), (19456, 2560), (576, 1536)])
def test_a_row_gets_the_same_bits_in_every_format_and_through_a_gate(format, outputs, inputs):
    """Large steps take the plain matrix in place of a packed one."""
    cuda.fix_cublas_summation_order()
    weight = held_as(format, torch.randn(1, outputs, inputs, dtype=torch.bfloat16) / 40).select(0)
    is_packed = format is WeightFormat.PACKED
    large = Weight(weight.read(torch.bfloat16)) if is_packed else weight
    x = torch.randn(4096, inputs, dtype=torch.bfloat16)
    for product in (cuda.linear, partial(cuda.gated_linear, activation="silu")):
        whole = product(x, large)
        for size in (1, 8, 24, 32) if is_packed else (1, 8, 24, 32, 64, 200, 256, 1000):
            assert torch.equal(product(x[-size:].clone(), weight), whole[-size:]), size


@gpu
@pytest.mark.parametrize("inputs", [2048, 18944])
def test_long_fp8_sums_err_far_less_than_the_rounding_of_their_terms(inputs):
    """Hopper's tensor cores add FP8 products with fewer bits than float32 has."""
    x = torch.randn(64, inputs, dtype=torch.bfloat16)
    matrix = torch.randn(256, inputs, dtype=torch.bfloat16)
    weight = held_as(WeightFormat.FP8_ROWS, matrix[None]).select(0)
    exact_sums = reference.linear_float32(x, weight)
    rounding_error = (exact_sums - x.float() @ matrix.float().T).norm()
    summing_error = (cuda.linear_float32(x, weight) - exact_sums).norm()
    print(f"summing errs {summing_error / rounding_error:.2f} times as much as rounding")
    assert summing_error < rounding_error / 2
