import asyncio

import pytest

from demo.evaluate import score
from tests.support.servers import Stack

pytestmark = pytest.mark.gpu


def test_bfloat16_on_the_gpu_is_within_a_point_of_float32_on_the_cpu(demo):
    with Stack(device="cuda", kv_tokens=65536) as stack:
        on_gpu = asyncio.run(score(stack.address))
    assert on_gpu.accuracy == pytest.approx(asyncio.run(score(demo.address)).accuracy, abs=0.01)
    assert on_gpu.accuracy >= 0.95
    assert on_gpu.tokens_per_step >= 3


def test_fp8_is_within_a_point_of_bfloat16():
    scores = {}
    for quantization in ("none", "fp8"):
        with Stack(device="cuda", kv_tokens=65536, quantization=quantization) as stack:
            scores[quantization] = asyncio.run(score(stack.address))
    assert scores["fp8"].accuracy == pytest.approx(scores["none"].accuracy, abs=0.01)


def test_packing_leaves_the_accuracy_as_it_is():
    scores = []
    for packs in (False, True):
        with Stack(device="cuda", kv_tokens=65536, pack_weights=packs) as stack:
            assert ("10 of the experts' 10 matrices are packed" in stack.shard.log) == packs
            scores.append(asyncio.run(score(stack.address)).accuracy)
    assert scores[0] == scores[1]
