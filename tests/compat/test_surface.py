"""All that a release offered by name is still there."""

import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from demask import Client
from tests.compat.comparison import assert_nothing_breaks
from tests.compat.versions import TODAY
from tests.support.servers import user, wait_until

BUF = Path(sys.executable).with_name("buf")

# Finding these in the release shows that each kind of name is really being collected.
KNOWN_NAMES = {
    "commands": ["demask shard --no-prefix-cache", "demask generate argument 0"],
    "names": [
        "demask.Client.generate(timeout)",
        "demask.DemaskError.code",
        "demask.Options[seed]",
        "demask.Reply.text",
        "demask_launcher.DiffusionLLMServing.address",
        "demask_launcher.SamplingParams.__init__(threshold)",
    ],
    "stubs": [
        "demask.v1.inference_pb2.Decoding.seed",
        "demask.v1.inference_pb2.FINISH_REASON_STOP",
        "demask.v1.shard_pb2_grpc.ShardStub.Generate",
    ],
}


@pytest.fixture(scope="module")
def surfaces(versions):
    return {
        age: version.run_script("print_surface.py", version.root / "pyproject.toml")
        for age, version in versions.items()
    }


def test_the_protos_have_no_breaking_change(release):
    old, new = release.root / "protos", TODAY.root / "protos"
    # The release's rules apply, so that loosening today's buf.yaml hides nothing.
    command = [BUF, "breaking", new, "--against", old, "--config", old / "buf.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("kind", KNOWN_NAMES)
def test_every_public_name_is_still_there(surfaces, kind):
    old, new = surfaces["old"][kind], surfaces["new"][kind]
    assert set(KNOWN_NAMES[kind]) <= old.keys()
    assert_nothing_breaks(old, new)


def test_every_http_route_is_still_there(release, shards):
    old = release.run_script("print_routes.py", shards["old"].address)
    new = TODAY.run_script("print_routes.py", shards["new"].address)
    assert "POST /v1/chat/completions" in old
    assert_nothing_breaks(old, new)


def metrics_of(server):
    """Returns the server's metrics as a surface."""
    url = re.search(r"metrics on (http://\S+)", server.log)[1]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, timeout=10) as page:
        text = page.read().decode()
    surface = {}
    for family in text_string_to_metric_families(text):
        labels = {label for sample in family.samples for label in sample.labels}
        surface[family.name] = {"type": family.type, "labels": sorted(labels)}
    return surface


@pytest.mark.parametrize("role", ["router", "shard"])
def test_every_metric_is_still_there(routers, shards, role):
    def metrics_after_a_request(age):
        router = routers[age, age]
        with Client(router.address) as client:
            client.generate(user("Sort 5, 3, 9, 1"))
        server = router if role == "router" else shards[age]
        # A counter shows its labels only once it has counted something.
        wait_until(lambda: "request ended" in server.log)
        return metrics_of(server)

    old, new = metrics_after_a_request("old"), metrics_after_a_request("new")
    assert "outcome" in old[f"demask_{role}_requests"]["labels"]
    assert_nothing_breaks(old, new)
