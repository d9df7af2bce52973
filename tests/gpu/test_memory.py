"""LLaDA2.0-mini's full shape on random weights. These tests need the GPU to themselves."""

import pytest

from benchmarks.cases import SHAPE
from tests.gpu.shapes import require_free_memory
from tests.support.checkpoints import random_prompt
from tests.support.servers import Stack, run_demask

pytestmark = pytest.mark.gpu
FULL_SIZE = {"model": SHAPE, "load_format": "random", "device": "cuda"}


@pytest.fixture(autouse=True)
def empty_card():
    require_free_memory(40)


def test_a_full_cache_with_sampling_does_not_run_out_of_memory():
    options = {
        "max_tokens": 64,
        "ignore_eos": True,
        "temperature": 1.0,
        "rule": "fixed",
        "steps": 4,
    }
    with Stack(context_length=8192, **FULL_SIZE) as stack:
        replies = stack.generate_all(
            [(random_prompt(8192 - 64, seed), options) for seed in range(128)]
        )
        assert [len(reply.token_ids) for reply in replies] == [64] * 128


def test_a_cache_that_cannot_fit_fails_at_start():
    result = run_demask("shard", port=0, kv_tokens=100_000_000, **FULL_SIZE)
    assert result.returncode == 1
    assert b"lower --kv-tokens" in result.stderr
