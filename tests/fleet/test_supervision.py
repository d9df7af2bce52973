"""Processes that die, freeze or load slowly, and the parents that watch them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import psutil
import pytest

from demask import Client, DemaskError
from demask.v1.shard_pb2 import DescribeRequest
from demask.v1.shard_pb2_grpc import ShardStub
from tests.support.checkpoints import copy_checkpoint, reference_flags
from tests.support.servers import Server, all_gone, frozen, run_demask, wait_until

pytestmark = pytest.mark.slow  # Most of these wait for a timeout to pass.

# A busy machine may keep a healthy process waiting, so this is not as short as it could be.
STEP_TIMEOUT = 4


def wait_for_descendants(server, count):
    """Returns them once each has begun its own program."""

    def have_begun():
        commands = [server.process.args, *(each.cmdline() for each in server.descendants())]
        return len(set(map(tuple, commands))) == 1 + count

    wait_until(have_begun)
    return server.descendants()


def is_tethered(process):
    """Setting O_ASYNC on the child's standard input is the parent's last step."""
    details = Path(f"/proc/{process.pid}/fdinfo/0").read_text().split()
    flags = int(details[details.index("flags:") + 1], 8)
    return bool(flags & os.O_ASYNC)


def with_startup_code(folder, code):
    """An environment in which each Python process first runs this code."""
    (folder / "sitecustomize.py").write_text(code)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.parametrize(("command", "descendants"), [("shard", 1), ("serve", 2)])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_rank_that_still_imports_does_not_outlive_its_parent(command, descendants, is_stopped):
    with Server(command, **reference_flags("llada2")) as server:
        processes = wait_for_descendants(server, descendants)
        if is_stopped:
            # Until its parent has tethered it, a child must end itself, and a stopped one cannot.
            wait_until(lambda: all(map(is_tethered, processes)))
            for process in processes:
                process.suspend()
        server.process.kill()
        wait_until(lambda: all_gone(processes))
        assert server.wait_ready() is None


PARENT = """
import os, sys, threading, time
from demask_common.tether import Tethered

children = []
sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
thread = threading.Thread(target=lambda: children.append(Tethered(sleeper, os.environ)))
thread.start()
thread.join()
if (fork := os.fork()) != 0:
    print(children[0].process.pid, fork, flush=True)
time.sleep(600)
"""


def test_a_child_lives_as_long_as_its_parent_whatever_threads_end_and_forks_stay():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        child, fork = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        try:
            wait_until(lambda: child.status() == psutil.STATUS_SLEEPING)
            parent.kill()
            wait_until(lambda: all_gone([child]))
        finally:
            parent.kill()
            fork.kill()


def test_a_rank_that_freezes_on_an_idle_shard_ends_the_shard():
    with Server("shard", tp=2, step_timeout=STEP_TIMEOUT, **reference_flags("llada2")) as shard:
        assert shard.address
        ranks = shard.descendants()
        ranks[1].suspend()
        assert shard.process.wait(60) == 1
        assert "has frozen while the shard is idle" in shard.log
        wait_until(lambda: all_gone(ranks))


def test_serve_replaces_a_restarted_shard_whose_rank_freezes_while_it_loads():
    flags = reference_flags("llada2", step_timeout=STEP_TIMEOUT, shard_wait=120)
    with Server("serve", **flags) as server, Client(server.address) as client:
        expected = client.generate([1, 2, 3], max_tokens=8).token_ids
        first = server.descendants()
        first[0].kill()
        wait_until(lambda: "restarting it" in server.log)
        _, rank = wait_for_descendants(server, 2)
        with frozen(rank):
            wait_until(lambda: all_gone([rank]))
        wait_until(lambda: "has frozen while the shard loads" in server.log)
        assert client.generate([1, 2, 3], max_tokens=8).token_ids == expected


def test_a_load_that_waits_for_a_slow_volume_is_no_hang(tmp_path):
    code = f"""
import sys, time

def wait_at_first_weights(event, arguments, waited=[]):
    if event == "open" and str(arguments[0]).endswith(".safetensors") and not waited:
        waited.append(True)
        print("the volume is slow", file=sys.stderr)
        time.sleep({2 * STEP_TIMEOUT})

sys.addaudithook(wait_at_first_weights)
"""
    flags = reference_flags(copy_checkpoint("llada2", tmp_path), step_timeout=STEP_TIMEOUT)
    with Server("shard", with_startup_code(tmp_path, code), **flags) as shard:
        assert shard.address
        assert "the volume is slow" in shard.log


def accepts(address, key):
    with Client(address, api_key=key) as client:
        try:
            client.model_info(timeout=30)
        except DemaskError as error:
            return error.code.name != "UNAUTHENTICATED"
    return True


def test_serve_passes_good_keys_on_to_its_shards_and_restarts_them_despite_bad_ones(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("old-key")
    with Server("serve", api_key_file=keys, shard_wait=600, **reference_flags("llada2")) as server:
        address = server.address
        processes = server.descendants()
        keys.write_text("new-key")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.log.count("reloaded") == 2)
        assert (accepts(address, "old-key"), accepts(address, "new-key")) == (False, True)
        assert server.descendants() == processes

        keys.unlink()
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "stay in force" in server.log)
        processes[0].kill()
        with Client(address, api_key="new-key") as client:
            shard = client.generate([1], max_tokens=4).shard
        with grpc.insecure_channel(shard) as channel:
            metadata = [("authorization", "Bearer new-key")]
            assert ShardStub(channel).Describe(DescribeRequest(), metadata=metadata).fingerprint


# With an old driver, NVML still counts the card, and CUDA fails only when it is first used.
OLD_DRIVER = """
import sys

if any(word.startswith("demask_shard.") for word in sys.orig_argv):
    import torch

    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    torch.cuda.is_available = lambda: False
    torch.cuda.device_count = lambda: 1
    torch.cuda.init = fail
"""


@pytest.mark.parametrize(("command", "flags"), [("shard", {}), ("serve", {"dp": 2})])
def test_a_driver_that_is_too_old_gives_one_message(tmp_path, command, flags):
    environment = with_startup_code(tmp_path, OLD_DRIVER) | {"CUDA_VISIBLE_DEVICES": "0"}
    result = run_demask(command, port=0, log_format="json", environment=environment, **flags)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    (message,) = [line["message"] for line in lines if line["level"].lower() != "info"]
    assert result.returncode == 1
    assert "driver on your system is too old" in message
    assert "update the NVIDIA driver" in message
