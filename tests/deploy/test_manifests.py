"""What the manifests must agree on with the servers, and the API server cannot know."""

import os
import re
import subprocess
from copy import deepcopy

import pytest
import yaml

from demask_launcher.cli import main
from demask_router.discovery import LOOKUP_SECONDS
from demask_shard.server.launch import SHARED_MEMORY_BYTES
from tests.deploy.manifests import (
    DNS_CACHE_SECONDS,
    K8S,
    OVERLAYS,
    ROOT,
    TWO_NODES,
    Manifests,
    overlay,
)
from tests.support.servers import DEMASK

each_overlay = pytest.mark.parametrize("name", OVERLAYS)
each_role = pytest.mark.parametrize("role", ["router", "shard"])


def shared_memory_bytes(manifests):
    volume = manifests.mounts("shard")["/dev/shm"]["emptyDir"]
    assert volume["medium"] == "Memory"
    return int(volume["sizeLimit"][:-2]) << {"Mi": 20, "Gi": 30}[volume["sizeLimit"][-2:]]


@each_overlay
@each_role
def test_every_setting_is_a_flag_with_a_valid_value(name, role, monkeypatch):
    settings = {
        key: value
        for key, value in overlay(name).environment(role).items()
        if key.startswith("DEMASK_")
    }
    for key, value in settings.items():
        monkeypatch.setenv(key, value)
    command = main.get_command(None, role)
    assert settings.keys() <= {parameter.envvar for parameter in command.params}
    command.make_context(role, overlay(name).container(role)["args"][1:])
    assert overlay(name).pod(role)["spec"]["enableServiceLinks"] is False


@each_overlay
@each_role
def test_grace_period_fits_the_pause_and_the_drain(name, role):
    manifests = overlay(name)
    settings, pause = manifests.environment(role), manifests.pause(role)
    if role == "shard":
        assert pause > DNS_CACHE_SECONDS + LOOKUP_SECONDS
    else:
        assert pause > 1.1 * float(settings["DEMASK_MAX_CONNECTION_AGE"])  # gRPC adds up to a tenth
    grace = manifests.pod(role)["spec"]["terminationGracePeriodSeconds"]
    assert grace > pause + float(settings["DEMASK_DRAIN_TIMEOUT"])


@pytest.mark.parametrize("name", ["llada2-mini", "llada2-flash", TWO_NODES])
def test_the_manual_pins_the_revision_that_an_overlay_leaves_at_main(name, tmp_path):
    assert overlay(name).environment("shard")["DEMASK_REVISION"] == "main"
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    [pin] = (block for block in blocks if "DEMASK_REVISION" in block)
    commit = "1" * 40  # YAML could take it for a number
    own = yaml.safe_load(pin.replace("COMMIT", commit))
    own["resources"] = [os.path.relpath(K8S / "overlays" / name, tmp_path)]
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
    pinned = Manifests(tmp_path).environment("shard")
    assert pinned == overlay(name).environment("shard") | {"DEMASK_REVISION": commit}


def test_a_prefill_pod_differs_from_a_shards_only_in_its_role():
    manifests = overlay("llada2-mini-prefill")
    pod = deepcopy(manifests.get("StatefulSet", "demask-prefill")["spec"]["template"])
    assert pod["metadata"]["labels"].pop("demask-role") == "prefill"
    assert pod["spec"]["containers"][0]["args"].pop() == "--role=prefill"
    assert pod == manifests.pod("shard")


@each_overlay
def test_a_shard_has_a_gpu_for_each_rank(name):
    settings = overlay(name).environment("shard")
    ranks = int(settings.get("DEMASK_TP", 1)) if settings["DEMASK_DEVICE"] == "cuda" else 0
    ranks //= int(settings.get("DEMASK_NNODES", 1))
    assert overlay(name).container("shard")["resources"]["limits"].get("nvidia.com/gpu", 0) == ranks


@each_overlay
def test_shards_get_more_shared_memory_than_a_container_has(name):
    assert shared_memory_bytes(overlay(name)) >= SHARED_MEMORY_BYTES > 64 << 20


@pytest.mark.parametrize("mounted", [False, True])
def test_a_split_shard_says_what_to_change_unless_shared_memory_is_mounted(mounted, monkeypatch):
    size = shared_memory_bytes(overlay("llada2-flash")) if mounted else 64 << 20
    mount = f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if (trial := subprocess.run([*isolated, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"a private /dev/shm is not permitted here: {trial.stderr.strip()}")
    # Start-up then ends by itself, once the ranks find no GPU.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*isolated, *DEMASK, "shard", "--tp=2", "--device=cuda", "--port=0"]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert "CUDA" in log
    for advice in (
        "/dev/shm holds only 64 MiB",
        "emptyDir with 'medium: Memory' at /dev/shm",
        "--shm-size",
    ):
        assert (advice in log) != mounted, log
