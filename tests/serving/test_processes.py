"""Starting, failing to start, and stopping."""

import os
import re
import signal
import socket
import subprocess

import grpc
import psutil
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from demask import Client, DemaskError
from tests.support.checkpoints import copy_checkpoint, reference_flags
from tests.support.servers import (
    DEMASK,
    Server,
    all_gone,
    free_port,
    is_serving,
    run_demask,
    user,
    wait_until,
)


def assert_one_message(result, *phrases):
    lines = [line for line in result.stderr.decode().splitlines() if " INFO " not in line]
    assert result.returncode != 0
    assert len(lines) == 1, lines
    assert all(phrase in lines[0] for phrase in phrases), lines


def test_a_missing_checkpoint_ends_start_up(tmp_path):
    assert_one_message(
        run_demask("serve", port=0, model=tmp_path / "absent"), "there is no folder", "absent"
    )


def test_a_hub_id_that_cannot_be_fetched_ends_start_up():
    result = run_demask("shard", port=0, model="owner/absent", environment={"HF_HUB_OFFLINE": "1"})
    assert_one_message(result, "owner/absent", "hub")


def test_a_truncated_checkpoint_ends_start_up(tmp_path):
    weights = copy_checkpoint("llada2", tmp_path) / "model-00002-of-00002.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_one_message(
        run_demask("serve", port=0, **reference_flags(weights.parent)), weights.name, "truncated"
    )


def test_an_unsupported_checkpoint_ends_start_up(tmp_path):
    folder = copy_checkpoint("llada2", tmp_path, model_type="bert")
    assert_one_message(run_demask("serve", port=0, model=folder), "'bert'", "not supported")


def test_the_sglang_engine_says_what_to_install_and_its_flags_need_it():
    assert_one_message(run_demask("serve", port=0, engine="sglang"), "pip install '.[sglang]'")
    assert_one_message(
        run_demask("serve", port=0, trust_remote_code=True), "only to --engine sglang"
    )


def test_a_flag_of_the_native_engine_is_refused_before_sglang_is_asked_for():
    result = run_demask("serve", port=0, engine="sglang", quantization="fp8")
    assert_one_message(result, "--quantization does not apply")


def test_a_default_that_would_have_no_effect_ends_start_up():
    assert_one_message(
        run_demask("serve", port=0, steps=4), "steps does not apply to rule 'threshold'"
    )


@pytest.mark.parametrize(
    "command", [["serve"], ["shard"], ["router", "--shard=127.0.0.1:1"]], ids=lambda c: c[0]
)
def test_a_busy_port_ends_start_up(demo, command):
    port = demo.address.split(":")[1]
    assert_one_message(
        run_demask(*command, environment={"DEMASK_PORT": port}), demo.address, "already in use"
    )


@pytest.mark.parametrize(
    ("stop", "when_ready"), [(signal.SIGINT, True), (signal.SIGINT, False), (signal.SIGKILL, True)]
)
def test_no_process_is_left_behind(stop, when_ready):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*DEMASK, "serve", "--port=0", "--device=cpu"], start_new_session=True, **pipes
    ) as serve:
        try:
            wait_until(lambda: len(psutil.Process(serve.pid).children(recursive=True)) == 2)
            descendants = psutil.Process(serve.pid).children(recursive=True)
            assert not when_ready or b"ready on" in serve.stdout.readline()
        finally:
            os.killpg(serve.pid, stop)  # as a terminal does
        assert b"Traceback" not in serve.communicate(timeout=60)[1]
    assert serve.returncode == (0 if stop == signal.SIGINT else -stop)
    wait_until(lambda: all_gone(descendants))


@pytest.mark.parametrize("service", ["Inference", "Shard"])
def test_both_servers_have_health_and_reflection(demo, service):
    address = demo.address if service == "Inference" else demo.shard.address
    assert is_serving(address)
    assert is_serving(address, "liveness")
    with grpc.insecure_channel(address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {f"demask.v1.{service}", "grpc.health.v1.Health"} <= set(database.get_services())
        assert database.FindFileContainingSymbol(f"demask.v1.{service}").service[0].name == service


def test_a_router_without_a_shard_is_alive_but_not_ready():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = free_port()
        with Server(
            "router", port=port, shard=f"127.0.0.1:{silent.getsockname()[1]}", shard_wait=0.1
        ) as router:
            wait_until(lambda: is_serving(f"127.0.0.1:{port}", "liveness"))
            assert is_serving(f"127.0.0.1:{port}") is False
            with (
                Client(f"127.0.0.1:{port}") as client,
                pytest.raises(DemaskError, match="UNAVAILABLE: no shard"),
            ):
                client.generate("x")
            wait_until(lambda: "is not ready: failed to connect" in router.log)


def test_the_router_runs_without_torch_or_any_other_package_of_the_shard(demo, tmp_path):
    for package in (
        "torch",
        "triton",
        "transformers",
        "numpy",
        "safetensors",
        "huggingface_hub",
        "psutil",
        "loky",
    ):
        (tmp_path / f"{package}.py").write_text(
            f"raise ModuleNotFoundError('no {package}', name='{package}')"
        )
    environment = {
        "PYTHONPATH": os.pathsep.join(
            [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        )
    }
    with (
        Server("router", environment, shard=demo.shard.address) as router,
        Client(router.address) as client,
    ):
        assert client.generate(user("Sort 5, 3, 9, 1")).text == "1, 3, 5, 9"


def test_the_ready_line_comes_in_one_piece_even_when_python_is_unbuffered():
    """A parent that read half of it would close the pipe, and the rest would end the server."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)  # each write is one message
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with (
        ours,
        theirs,
        subprocess.Popen([*DEMASK, "shard", "--port", "0"], stdout=theirs, env=unbuffered) as shard,
    ):
        try:
            ours.settimeout(120)
            first_write = next(filter(None, iter(lambda: ours.recv(1000), None)))
        finally:
            shard.terminate()
    assert re.fullmatch(rb"demask shard ready on 127\.0\.0\.1:\d+\n", first_write)
