import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.deploy.images import dockerfile
from tests.deploy.manifests import ROOT, overlay

each_role = pytest.mark.parametrize("role", ["router", "shard"])


@each_role
def test_dockerfile_passes_the_linter(role):
    lint = subprocess.run(
        [Path(sys.executable).with_name("hadolint"), dockerfile(role)], capture_output=True
    )
    assert lint.returncode == 0, lint.stdout.decode()


@each_role
def test_image_is_the_one_that_the_pod_expects(images, role):
    manifests, image = overlay("llada2-mini"), images[role]
    security = manifests.pod(role)["spec"]["securityContext"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert manifests.container(role)["image"] == f"demask-{role}:{version}"
    assert (
        image.user == f"{security['runAsUser']}:{security['runAsGroup']}"
        and security["runAsUser"] != 0
    )
    assert f"demask {role}" in image.run(*image.entrypoint, *image.arguments, "--help")


def test_only_the_shard_image_has_torch(images):
    router, shard = (images[role].run("pip", "freeze").lower() for role in ("router", "shard"))
    assert "grpcio==" in router and "torch" not in router and "transformers" not in router
    assert "torch==2.11.0" in shard
    assert "torch 2.11.0 and Triton 3.6.0" in (ROOT / "README.md").read_text()
    assert "opentelemetry-sdk==" in router and "opentelemetry-sdk==" in shard


def test_all_that_a_shard_writes_is_on_a_volume(images):
    mounts = overlay("llada2-mini").mounts("shard")
    caches = [images["shard"].environment[name] for name in ("HOME", "HF_HOME", "TRITON_CACHE_DIR")]
    for path in [*caches, "/tmp"]:
        assert any(Path(path).is_relative_to(mount) for mount in mounts), path
