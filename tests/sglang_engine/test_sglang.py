"""Real SGLang on a CPU, beside the native engine, on one tiny checkpoint."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from demask import Client, DemaskError
from demask_shard.models.loading.checkpoint import DEMO_MODEL, Checkpoint
from tests.support.checkpoints import ROOT, random_prompt
from tests.support.servers import Server, all_gone, frozen, generate_all, is_serving, wait_until

pytestmark = pytest.mark.timeout(900)

PYTHON = str(ROOT / ".venv-sglang" / "bin" / "python")
CONFIG = {
    "model_type": "llada2_moe",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "vocab_size": 157184,  # SGLang knows the mask only by its published id
    "max_position_embeddings": 4096,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "use_bias": False,
    "first_k_dense_replace": 1,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,  # SGLang's CPU experts ignore any other
}
ANSWER = {"max_tokens": 70, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("tiny"), torch.Generator().manual_seed(0)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "configuration.py").write_text(
        f"open({str(folder / 'code-ran')!r}, 'w')\nraise SystemExit(9)\n"
    )
    checkpoint = Checkpoint(str(folder))
    tensors = {}
    for name, shape in checkpoint.family.layout(checkpoint.config, ()).shapes().items():
        values = torch.randn(shape, generator=generator)
        # The head is sharp, so that some positions are confident.
        scale = 2.0 if name == "lm_head.weight" else 0.2
        tensors[name] = (1 + 0.1 * values if "norm" in name else scale * values).bfloat16()
    tensors["lm_head.weight"][156895] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def sglang_shard(model, scratch, **flags):
    environment = {
        "PYTHONPATH": str(Path(__file__).parent / "stand_ins"),
        "PYTHONDONTWRITEBYTECODE": "",  # or each of its processes compiles it anew, for minutes
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_MODULES_CACHE": str(scratch / "modules"),
        "TORCHDYNAMO_DISABLE": "1",
    }
    options = {
        "engine": "sglang",
        "kv_tokens": 4096,
        "max_running": 4,
        "step_timeout": 120,
        **flags,
    }
    return Server("shard", environment, PYTHON, model=model, **options)


@pytest.fixture(scope="module")
def sglang(model, tmp_path_factory):
    with sglang_shard(model, tmp_path_factory.mktemp("sglang")) as shard:
        yield shard


@pytest.fixture(scope="module")
def native(model):
    with Server("shard", model=model) as shard:
        yield shard


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(*shards, **flags):
            router = stack.enter_context(
                Server("router", shard=tuple(shard.address for shard in shards), **flags)
            )
            client = stack.enter_context(Client(router.address))
            wait_until(lambda: all(shard.ready for shard in client.shards()))
            return client

        yield connect


def tokens_of(events):
    return [token_id for event in events for token_id in event.token_ids]


def test_it_streams_the_native_engines_tokens_in_blocks(sglang, native, connect):
    client = connect(sglang, native)
    for length in (5, 40, 64):
        expected = client.generate(random_prompt(length), shard=native.address, **ANSWER)
        events = list(client.stream(random_prompt(length), shard=sglang.address, **ANSWER))
        assert tokens_of(events) == expected.token_ids
        assert len(set(expected.token_ids)) > 3
        assert (len(events[0].token_ids), events[-1].finish_reason) == (32 - length % 32, "length")
    stop = {"stop_token_ids": [expected.token_ids[40]], "max_tokens": 70}
    replies = [
        client.generate(random_prompt(64), shard=shard.address, **stop)
        for shard in (sglang, native)
    ]
    assert replies[0].token_ids == replies[1].token_ids
    assert replies[0].finish_reason == "stop"


def test_it_ran_no_code_from_the_checkpoint(sglang, model):
    assert is_serving(sglang.address)
    assert not (model / "code-ran").exists()


def test_what_it_would_ignore_is_refused_by_name(sglang, connect):
    client = connect(sglang)
    assert client.model_info().engine == "sglang"
    assert not client.model_info().has_grammar
    ignored = {
        "temperature": 0.7,
        "threshold": 0.5,
        "rule": "fixed",
        "block_length": 8,
        "logprobs": True,
        "drafts": True,
        "presence_penalty": 1,
        "logit_bias": {5: 1},
    }
    for name, value in ignored.items():
        with pytest.raises(DemaskError, match=f"INVALID_ARGUMENT: {name} .*sglang engine"):
            next(client.stream([1], **{name: value}))
    assert (
        len(
            client.generate(
                [1], max_tokens=3, temperature=0, threshold=0.9, seed=1, top_p=0.5
            ).token_ids
        )
        == 3
    )


def test_in_a_mixed_pool_what_it_cannot_do_goes_to_a_native_shard(sglang, native, connect):
    client = connect(sglang, native, balance="round-robin")
    assert {
        client.generate([1], max_tokens=2, temperature=1, block_length=4).shard for _ in range(4)
    } == {native.address}
    with pytest.raises(DemaskError, match="INVALID_ARGUMENT: temperature"):
        client.generate([1], temperature=1, shard=sglang.address)


def test_cancelling_and_a_deadline_free_it(sglang, connect):
    client = connect(sglang)
    events = client.stream(random_prompt(40), max_tokens=3000, ignore_eos=True)
    next(events)
    next(events)
    load = sglang.load()
    assert (load.running, load.free_pages < load.total_pages, load.work > 0) == (1, True, True)
    events.close()
    sglang.wait_idle()  # the pages are SGLang's own count
    with pytest.raises(DemaskError, match="DEADLINE_EXCEEDED"):
        client.generate([1], max_tokens=3000, ignore_eos=True, timeout=1)
    sglang.wait_idle()


def test_a_stream_moves_from_a_killed_sglang_shard_to_a_native_one(sglang, native, connect):
    client, long = connect(sglang, native, balance="round-robin"), ANSWER | {"max_tokens": 200}
    events = client.stream(random_prompt(40), **long)
    first, processes = next(events), sglang.descendants()
    assert sglang.load().running == 1
    sglang.process.kill()
    events = [first, *events]
    assert (events[-1].shard, events[-1].failovers) == (native.address, 1)
    assert tokens_of(events) == client.generate(random_prompt(40), **long).token_ids
    wait_until(lambda: all_gone(processes))


def test_requests_that_together_exceed_its_cache_wait_their_turn(model, native, connect, tmp_path):
    requests = [(random_prompt(200, seed), ANSWER | {"max_tokens": 120}) for seed in range(3)]
    with sglang_shard(model, tmp_path, kv_tokens=512, max_waiting=1, log_format="json") as shard:
        with Server("router", shard=shard.address, max_failovers=0) as router:
            results = generate_all(router.address, requests)
        assert '"message": "SGLang 1.0.1 is warm"' in shard.log
    client = connect(native)
    refused = [result for result in results if isinstance(result, DemaskError)]
    assert [error.code.name for error in refused] == ["RESOURCE_EXHAUSTED"]
    for result, (prompt, options) in zip(results, requests, strict=True):
        assert result in refused or result.token_ids == client.generate(prompt, **options).token_ids


def test_the_joint_rule_matches_too_and_sigterm_drains(model, native, connect, tmp_path):
    joint = {"rule": "joint", "threshold": 0.7, "edit_threshold": 0.9, "max_post_edit_steps": 2}
    with sglang_shard(model, tmp_path, engine_option="dllm_fdfo=false", **joint) as shard:
        events = connect(shard).stream(random_prompt(40), **ANSWER)
        first, processes = next(events), shard.descendants()
        shard.process.send_signal(signal.SIGTERM)
        assert (
            tokens_of([first, *events])
            == connect(native).generate(random_prompt(40), **ANSWER, **joint).token_ids
        )
        assert shard.process.wait(60) == 0
        wait_until(lambda: all_gone(processes))


def test_a_prompt_that_takes_longer_than_the_step_timeout_is_no_hang(model, connect, tmp_path):
    """Without `dllm_fdfo`, as in SGLang 0.5, no chunk comes while a prompt is read."""
    # SGLang is also silent for all the forwards of a block. Short blocks make the prompt many
    # forwards long, and keep that silence far below the timeout on a busy machine.
    flags = {"engine_option": "dllm_fdfo=false", "step_timeout": 5, "block_length": 4}
    with sglang_shard(model, tmp_path, **flags) as shard, ThreadPoolExecutor() as threads:
        client = connect(shard, max_failovers=0)
        call = threads.submit(client.generate, random_prompt(1000), max_tokens=8, ignore_eos=True)

        # SGLang's scheduler runs in short turns, so that reading is slow on any machine.
        (scheduler,) = (each for each in shard.descendants() if "scheduler" in each.name())
        wait_until(lambda: shard.load().running)
        for _ in range(12):
            with frozen(scheduler):
                time.sleep(0.6)
            time.sleep(0.05)
        assert not call.done()
        assert len(call.result().token_ids) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rule": "soft"}, "has the rules threshold and joint, not 'soft'"),
        ({"step_tokens": 64}, "--step-tokens does not apply"),
        ({"quantization": "fp8"}, "--quantization does not apply"),
        ({"engine_option": "trust_remote_code=true"}, "cannot set trust_remote_code"),
        ({"model": DEMO_MODEL}, "takes id 156895 for this family's mask"),
    ],
)
def test_what_it_cannot_do_ends_start_up(model, tmp_path, flags, message):
    with sglang_shard(**{"model": model, "scratch": tmp_path, **flags}) as shard:
        assert shard.process.wait(120) == 1
        assert message in shard.log
