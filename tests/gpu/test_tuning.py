"""`demask tune`, and the shards that start after it."""

import json

import pytest

from tests.gpu.shapes import shortened
from tests.support.checkpoints import random_prompt
from tests.support.servers import Stack, run_demask

pytestmark = pytest.mark.gpu
REQUESTS = [
    (random_prompt(length), {"max_tokens": 32, "ignore_eos": True, "logprobs": True})
    for length in (5, 100, 900)
]


def test_tuned_tiles_are_read_and_change_no_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    folder = shortened("llada2-mini", tmp_path, layers=2, num_experts=64, moe_intermediate_size=256)
    model = {"model": str(folder), "pack_weights": True}
    flags = model | {
        "device": "cuda",
        "load_format": "random",
        "kv_tokens": 4096,
        "step_tokens": 1024,
    }

    def answers():
        with Stack(gpu_memory_fraction=1.0, **flags) as stack:
            return [(reply.token_ids, reply.logprobs) for reply in stack.generate_all(REQUESTS)]

    expected = answers()
    result = run_demask("tune", **model)
    assert result.returncode == 0, result.stderr
    print(result.stdout.decode())
    tables = list((tmp_path / "cache" / "demask-tiles").rglob("*.json"))
    assert [len(json.loads(path.read_text())) for path in tables] == [9, 9]
    assert answers() == expected

    tables[0].write_text("[")
    result = run_demask("shard", port=0, **flags)
    assert f"cannot read the tiles in {tables[0]}" in result.stderr.decode()
