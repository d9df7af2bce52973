"""Each way to install, in a clean environment outside the checkout."""

import json
import re
import shutil
import tomllib

import httpx2
import pytest

from demask_common.release import RELEASE
from demask_router.http.playground import STATIC
from tests.installs.environment import TORCH, Environment
from tests.support.checkpoints import ROOT


@pytest.fixture
def clean(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path)  # pytest would keep a gigabyte of torch for each of its last runs


def assert_serves_the_demo_model(clean):
    with clean.start_server("serve", "--port=0", "--device=cpu") as server:
        ready = server.stdout.readline()
        assert "ready on" in ready
        assert (
            clean.run("demask", "generate", "--address", ready.split()[-1], "Sort 5, 3, 9, 1")
            == "1, 3, 5, 9\n"
        )
    assert server.returncode == 0


def test_the_wheel_serves_the_demo_model(clean, tmp_path):
    clean.run("pip", "wheel", "--quiet", "--no-deps", ROOT)
    [wheel] = tmp_path.glob("demask-*.whl")
    clean.install(TORCH, wheel)
    assert_serves_the_demo_model(clean)


def test_the_wheel_serves_the_playground_without_torch(clean, tmp_path, demo):
    clean.run("pip", "wheel", "--quiet", "--no-deps", ROOT)
    clean.install(
        *tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["router"]
    )
    clean.install("--no-deps", *tmp_path.glob("demask-*.whl"))
    assert "torch" not in clean.run("pip", "freeze")
    with (
        clean.server("router", shard=demo.shard.address, http_port=0) as router,
        httpx2.Client(
            base_url=router.http_url.removesuffix("v1"), trust_env=False, timeout=60
        ) as http,
    ):
        assert http.get("/").content == (STATIC / "index.html").read_bytes()
        for file in set(STATIC.iterdir()) - {STATIC / "index.html"}:
            assert http.get(f"/playground/{file.name}").content == file.read_bytes()
        assert http.get("/playground/models").json()["models"][0]["name"] == "demask-demo"


def test_the_client_alone_has_no_torch_and_runs_its_readme(clean, demo):
    clean.install(ROOT / "client")
    installed = {
        package["name"].replace("_", "-")
        for package in json.loads(clean.run("pip", "list", "--format=json"))
    }
    assert installed - {"pip", "setuptools", "typing-extensions"} == {
        "demask-client",
        "googleapis-common-protos",
        "grpcio",
        "protobuf",
    }
    [program] = re.findall(
        r"```python\n(.*?)```", (ROOT / "client" / "README.md").read_text(), re.DOTALL
    )
    assert (
        clean.run("python", "-c", program.replace("localhost:50051", demo.address))
        == "7, 15, 42, 93"
    )


def test_a_git_url_serves_the_demo_model(clean):
    """This installs the last commit, not the working tree."""
    clean.install(TORCH, f"git+{ROOT.as_uri()}")
    assert_serves_the_demo_model(clean)


def test_the_two_distributions_agree_on_versions():
    whole, client = (
        tomllib.loads((at / "pyproject.toml").read_text())["project"]
        for at in (ROOT, ROOT / "client")
    )
    assert (client["version"], client["requires-python"]) == (
        whole["version"],
        whole["requires-python"],
    )
    assert whole["version"] == RELEASE
    assert set(client["dependencies"]) <= set(whole["dependencies"])
