"""Models from a hub on loopback."""

import json
import shutil

import pytest

from tests.support.checkpoints import DATA, copy_checkpoint, edit_weights, reference_flags
from tests.support.hub import MODEL, Hub
from tests.support.servers import Server, run_demask, wait_until

FLAGS = reference_flags("sdar", model=MODEL)


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        hub.push(DATA / "sdar")
        yield hub


def move_main(hub, tmp_path):
    folder = copy_checkpoint("sdar", tmp_path)
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    return hub.push(folder)


def test_a_revision_is_resolved_once_and_pins_the_weights(hub, tmp_path):
    first = hub.main
    with Server("shard", hub.environment, tp=2, log_format="json", **FLAGS) as shard:
        original = shard.fingerprint()
        assert hub.lookups == 1
        messages = [json.loads(line)["message"] for line in shard.log.splitlines()]
        assert f"{MODEL} at revision main is commit {first}" in messages
        assert "Fetching" not in shard.log
    second = move_main(hub, tmp_path)
    with (
        Server("shard", hub.environment, revision=first, **FLAGS) as pinned,
        Server("shard", hub.environment, **FLAGS) as unpinned,
    ):
        assert pinned.fingerprint() == original != unpinned.fingerprint()
        assert f"is commit {second}" in unpinned.log


@pytest.mark.slow
def test_serve_restarts_a_shard_on_the_commit_that_it_began_with(hub, tmp_path):
    with Server("serve", hub.environment, **FLAGS) as server:
        assert server.address
        second = move_main(hub, tmp_path)
        next(child for child in server.descendants() if "shard" in child.cmdline()).kill()
        wait_until(lambda: server.log.count("is ready") == 2)
        assert second not in server.log
        assert hub.lookups == 1


@pytest.mark.parametrize("command", ["shard", "serve"])
def test_a_revision_of_a_folder_is_refused(command):
    result = run_demask(command, port=0, model=DATA / "sdar", revision="main")
    assert result.returncode == 1
    assert b"--revision applies only to a hub id" in result.stderr


def test_an_unknown_revision_is_named(hub):
    result = run_demask("shard", port=0, environment=hub.environment, revision="v9", **FLAGS)
    assert result.returncode == 1
    assert b"at revision v9 from the hub failed" in result.stderr


def test_sigterm_in_a_download_leaves_no_partial_file_and_offline_mode_is_named(hub):
    def weights_are_arriving():
        return any(hub.cache.rglob("config.json")) and hub.partial_files()

    hub.flowing.clear()
    with Server("shard", hub.environment, **FLAGS) as shard:
        wait_until(weights_are_arriving)
        # This shard finds the download running, and leaves its file alone.
        partial = hub.partial_files()
        offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
        with Server("shard", offline, revision="v9", **FLAGS) as other:
            assert other.process.wait(30) == 1
            assert "offline mode is on" in other.log
        assert hub.partial_files() == partial

        shard.process.terminate()
        assert shard.process.wait(10) == 0
    assert not hub.partial_files()

    result = run_demask("shard", port=0, environment=offline, device="cpu", **FLAGS)
    assert b"offline mode is on" in result.stderr


def test_a_start_removes_what_a_killed_one_left_and_ignores_an_old_index(hub, tmp_path):
    blobs = hub.cache / "models--owner--model" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / "abc.12345678.incomplete").write_text("half")
    folder = copy_checkpoint("sdar", tmp_path)
    shutil.copy(DATA / "llada2" / "model.safetensors.index.json", folder)
    (folder / "adapter_config.json").write_text("{}")
    hub.push(folder)
    with Server("shard", hub.environment, **FLAGS) as shard:
        assert shard.address
        assert not hub.partial_files()
        assert "index is ignored" in shard.log
        assert "is not applied" in shard.log
    with Server("shard", hub.environment | {"HF_HUB_OFFLINE": "1"}, **FLAGS) as shard:
        assert shard.address


def test_ranks_that_cannot_connect_say_so_before_any_weight_is_fetched(hub):
    environment = hub.environment | {"GLOO_SOCKET_IFNAME": "no-such-link"}
    result = run_demask("shard", port=0, environment=environment, device="cpu", tp=2, **FLAGS)
    assert result.returncode == 1
    assert b"cannot connect over gloo" in result.stderr
    assert b"GLOO_SOCKET_IFNAME" in result.stderr
    assert b"Traceback" not in result.stderr
    assert any(hub.cache.rglob("config.json"))
    assert not any(hub.cache.rglob("*.safetensors"))


@pytest.mark.slow
def test_a_json_log_tells_how_a_long_download_and_the_load_go(hub):
    hub.flowing.clear()
    with Server("shard", hub.environment, log_format="json", **FLAGS) as shard:
        wait_until(lambda: f"downloading {MODEL}: " in shard.log)
        hub.flowing.set()
        assert shard.address
        messages = [json.loads(line)["message"] for line in shard.log.splitlines() if "{" in line]
    assert any(message.startswith("reading weights: ") for message in messages)
