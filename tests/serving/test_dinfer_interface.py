import socket
import threading
from dataclasses import fields

import psutil
import pytest
import torch

from demask_launcher import DiffusionLLMServing, SamplingParams
from tests.support.checkpoints import DATA, EOS, MASK, random_prompt
from tests.support.engines import make_engine, request, run
from tests.support.servers import all_gone, wait_until
from tests.support.traces import load_traces

IDS = {"mask_id": MASK, "eos_id": EOS}


def start(name="llada2", params=None, **arguments):
    return DiffusionLLMServing(
        DATA / name, sample_params=params or SamplingParams(**IDS), num_gpus=0, **arguments
    )


def padded(rows, padding):
    return torch.tensor([row + [padding] * (max(map(len, rows)) - len(row)) for row in rows])


def processes_of(server):
    servers = server._fleet._supervisor.servers
    workers = [psutil.Process(each.child.process.pid) for each in servers]
    return workers + [rank for worker in workers for rank in worker.children()]


@pytest.fixture(scope="module")
def server():
    with start(
        model_type="llada2-mini", backend="sglang", dp_size=2, start_port=41000, end_port=41999
    ) as server:
        yield server


def test_rows_of_a_padded_batch_on_two_shards_equal_the_engines(server):
    eos_case = next(case for case in load_traces("llada2") if case["name"] == "eos-threshold-b8")
    prompts = [
        random_prompt(30),
        [EOS, 4, EOS],
        eos_case["prompt"],
        *(random_prompt(n) for n in (1, 8, 17)),
    ]
    answers = run(
        make_engine(),
        [request(prompt, 45, [EOS], block_length=8, threshold=0.8) for prompt in prompts],
    )
    rows = [
        prompt + [i for i in answer if i != EOS]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    output = server.generate(padded(prompts, MASK), 45, 8, SamplingParams(threshold=0.8))
    assert torch.equal(output, padded(rows, EOS))
    assert 41000 <= int(server.address.split(":")[1]) <= 41999


def assert_traces_hold(server, family):
    for case in load_traces(family):
        names = {field.name for field in fields(SamplingParams)}
        params = SamplingParams(
            **{name: value for name, value in case["params"].items() if name in names}
        )
        lengths = case["params"]["gen_length"], case["params"]["block_length"]
        output = server.generate(torch.tensor([case["prompt"]]), *lengths, params)
        assert (output.tolist(), server.num_forwards) == (
            [case["prompt"] + case["expected"]],
            case["steps"],
        )


@pytest.mark.slow
def test_two_servers_at_once_each_give_their_own_traces_and_counts(server):
    with start("llada_moe", model_type="llada-moe", backend="vllm") as other:
        assert_traces_hold(other, "llada_moe")
        assert_traces_hold(server, "llada2")
        uncached = [
            other.generate(torch.tensor([[5, 6]]), 24, 8, SamplingParams(cache=cache))
            for cache in ("", None)
        ]
        assert torch.equal(*uncached)
        processes = processes_of(other)
    assert all_gone(processes)
    with pytest.raises(RuntimeError, match="stop_serving"):
        other.generate(torch.tensor([[1]]))


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[1, 2], [MASK, 2]], {}, "row 1: .*mask id"),
        ([[1, 2], [MASK, MASK]], {}, "row 1: prompt is empty"),
        ([1, 2], {}, r"\[batch, length\]"),
        ([[1, 2]], {"max_length": 100}, "exceed max_length 100"),
        ([[1, 2]], {"use_bd": False}, "use_bd=False does not fit"),
        ([[1, 2]], {"mask_id": 5}, "mask_id=5 differs"),
        ([[1, 2]], {"parallel_decoding": "treshold"}, "parallel_decoding must be one of"),
        ([[1, 2]], {"use_credit": "false"}, "use_credit must be of type bool"),
        ([[1, 2]], {"threshold": None}, "threshold must be of type float"),
        ([[1, 2]], {"eos_id": 9999}, "eos_id holds 9999"),
        ([[1, 2]], {"cache": "duel"}, "cache must be one of"),
    ],
)
def test_bad_input_fails_its_own_call_only(server, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        server.generate(torch.tensor(prompts), sample_params=SamplingParams(**params))
    assert server.generate(torch.tensor([[1, 2]]), 4, 4).shape == (1, 6)


def test_after_a_timeout_the_next_call_gets_its_own_answer():
    slow = SamplingParams(parallel_decoding="fixed", steps=32, early_stop=False, max_length=32768)
    with start(timeout=2) as server:
        expected = server.generate(torch.tensor([[7]]), 4, 4)
        with pytest.raises(RuntimeError, match="timeout of 2 s"):
            server.generate(torch.tensor([[1]]), 30_000, 32, slow)
        assert torch.equal(server.generate(torch.tensor([[7]]), 4, 4), expected)


@pytest.mark.parametrize("victim", [0, -1], ids=["shard", "rank"])
def test_a_workers_failure_raises_and_no_process_is_left(victim):
    server = start(params=SamplingParams(early_stop=False, max_length=32768, **IDS), dp_size=2)
    processes = processes_of(server)
    threading.Timer(0.5, processes[victim].kill).start()
    with pytest.raises(RuntimeError, match="the shard exited"):
        server.generate(torch.tensor([[1], [2]]), 30_000, 32)
    server.stop_serving()
    wait_until(lambda: all_gone(processes))


def test_a_failed_start_says_why_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(RuntimeError, match="there is no folder"):
        start("absent")
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        pytest.raises(RuntimeError, match="already in use"),
    ):
        start(server_port=busy.getsockname()[1])
    assert all_gone(set(psutil.Process().children(recursive=True)) - before)
