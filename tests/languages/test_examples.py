"""The commands of examples/README.md, run where there is nothing of demask but its protos."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.checkpoints import ROOT
from tests.support.servers import Server

ANSWER = "Step 1: 17 + 8 = 25\nStep 2: 25 - 5 = 20\nStep 3: 20 + 19 = 39\nThe answer is 39."


def commands(heading):
    """The shell blocks of a section."""
    section = (
        (ROOT / "examples" / "README.md")
        .read_text()
        .split(f"\n## {heading}\n")[1]
        .split("\n## ")[0]
    )
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in ("examples", "protos"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("build", "node_modules")
        )

    def run(script, address, **variables):
        line = ["bash", "-ec", script.replace("localhost:50051", address)]
        return subprocess.run(
            line, cwd=folder, env=os.environ | variables, capture_output=True, text=True
        )

    return run


@pytest.fixture(scope="module")
def guarded(demo):
    with Server("router", shard=(demo.shard.address,), api_key="sesame") as router:
        yield router


@pytest.mark.parametrize("language", ["Node.js", "C++"])
def test_an_example_streams_the_answer(shell, demo, language):
    [script] = commands(language)
    result = shell(script, demo.address)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith(f"\n{ANSWER}\n")
    assert re.search(r"[1-9]\d* tokens in [1-9]\d* steps\n$", result.stderr)


@pytest.mark.parametrize("language", ["Node.js", "C++"])
def test_an_example_reports_a_refusal_and_sends_the_key(shell, guarded, language):
    [script] = commands(language)
    refused = shell(script, guarded.address)
    assert refused.returncode == 1
    assert "the API key is missing or wrong" in refused.stderr
    assert shell(script, guarded.address, DEMASK_API_KEY="sesame").stdout.endswith(f"\n{ANSWER}\n")


def test_grpcurl_finds_the_service_by_reflection_and_streams(shell, demo):
    results = [shell(script, demo.address) for script in commands("grpcurl")]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3
    described, streamed, health = (result.stdout for result in results)
    assert "demask.v1.Inference\n" in described
    assert "max_tokens" in described
    *commits, last = json.loads("[" + streamed.replace("}\n{", "},{") + "]")
    assert len(commits) > 1
    assert "".join(event["commit"].get("text", "") for event in commits) == ANSWER
    assert "FINISH_REASON_STOP" in last["ending"].values()
    assert json.loads(health) == {"status": "SERVING"}
