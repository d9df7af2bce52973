"""Dense products, against their twins and against themselves in other batches."""

import pytest
import torch

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.weights import Weight, quantize
from tests.kernels.support import assert_close, assert_same_bits, gpu


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(7, 128, 24), (70, 100, 67)])
@pytest.mark.parametrize("fp8", [False, True], ids=["wide", "fp8"])
def test_linear(dtype, tokens, inputs, outputs, fp8):
    x = torch.randn(tokens, 2 * inputs, dtype=dtype)[:, :inputs]  # as `gate` leaves it
    matrix = torch.randn(outputs, inputs, dtype=dtype)
    weight = Weight(*quantize(matrix)) if fp8 else Weight(matrix)
    assert_close(cuda.linear(x, weight), reference.linear(x, weight))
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
