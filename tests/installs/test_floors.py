"""The oldest release of every dependency that pyproject.toml allows, all in one environment.

torch is the exception, and stays at the Makefile's release: any other is gigabytes of CUDA.
"""

import json
import shutil
import tomllib

import grpc
import openai
import pytest
from packaging.requirements import Requirement

from demask import Client, DemaskError
from tests.installs.environment import TORCH, Environment
from tests.support.checkpoints import DATA, ROOT, reference_flags
from tests.support.health import assert_a_watcher_outlasts_another
from tests.support.hub import MODEL, Hub
from tests.support.servers import user

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
QUESTION, ANSWER = "Sort 5, 3, 9, 1", "1, 3, 5, 9"


def floor(dependency):
    requirement = Requirement(dependency)
    if requirement.name == "torch":
        return TORCH
    [version] = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return f"{requirement.name}=={version}"


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floors")
    environment = Environment(folder)
    environment.install(ROOT, *map(floor, PYPROJECT["project"]["dependencies"]))
    yield environment
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def server(oldest):
    with oldest.server("serve", http_port=0, metrics_port=0) as server:
        assert server.address
        yield server


def test_grpc_answers_and_is_counted_in_the_metrics(oldest, server):
    assert oldest.run("demask", "generate", "--address", server.address, QUESTION) == f"{ANSWER}\n"
    assert server.metrics()["demask_router_requests_total ok"] >= 1


def test_a_refusal_has_its_reason_and_field(server):
    with Client(server.address) as client, pytest.raises(DemaskError) as refusal:
        client.generate(user(QUESTION), threshold=7)
    error = refusal.value
    assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    assert (error.reason, error.field) == ("INVALID_VALUE", "threshold")


def test_http_answers_whole_and_in_a_stream(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=server.http_url, api_key="none", http_client=transport) as client:
        request = {"model": client.models.list().data[0].id, "messages": user(QUESTION)}
        assert client.chat.completions.create(**request).choices[0].message.content == ANSWER
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER


def test_a_schema_holds_over_http(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    schema = {"type": "json_schema", "name": "seven", "schema": {"enum": [[7]]}}
    with openai.OpenAI(base_url=server.http_url, api_key="none", http_client=transport) as client:
        response = client.responses.create(input=QUESTION, text={"format": schema})
        document = transport.get(server.http_url.removesuffix("/v1") + "/openapi.json").json()
    assert json.loads(response.output_text) == [7]
    assert "/v1/responses" in document["paths"]


def test_a_batch_is_answered(oldest, server, tmp_path):
    requests = tmp_path / "requests.jsonl"
    lines = [{"id": "a", "prompt": QUESTION}, {"id": "b", "messages": user(QUESTION)}]
    requests.write_text("\n".join(map(json.dumps, lines)))
    output = oldest.run("demask", "generate", "--address", server.address, "--input", requests)
    records = map(json.loads, output.splitlines())
    assert [(record["id"], record["text"]) for record in records] == [("a", ANSWER), ("b", ANSWER)]


def test_a_model_comes_from_a_hub_and_health_has_two_watchers(oldest, tmp_path):
    with Hub(tmp_path) as hub:
        hub.push(DATA / "sdar")
        flags = reference_flags("sdar", model=MODEL)
        with oldest.server("shard", hub.environment, **flags) as shard:
            assert_a_watcher_outlasts_another(shard.address, stop=shard.process.terminate)
            assert f"is commit {hub.main}" in shard.log


def test_the_routers_image_has_the_same_floors():
    assert set(PYPROJECT["dependency-groups"]["router"]) <= set(
        PYPROJECT["project"]["dependencies"]
    )
