"""Infilling over HTTP, request ids, and the playground's files."""

import re

import httpx2
import pytest

from demask import Hole
from tests.support.servers import Server, user, wait_until

PROMPT = (
    "<role>HUMAN</role>To JSON: Mia, 27, is a pilot in Tokyo.<|role_end|><role>ASSISTANT</role>"
)
KEY = {"Authorization": "Bearer sk-1"}


def http_client(router, **options):
    return httpx2.Client(
        base_url=router.http_url.removesuffix("/v1"), trust_env=False, timeout=60, **options
    )


@pytest.fixture(scope="module")
def router(demo):
    with Server("router", shard=demo.shard.address, http_port=0, api_key="sk-1") as router:
        yield router


@pytest.fixture(scope="module")
def http(router):
    with http_client(router, headers=KEY) as client:
        yield client


def test_holes_are_filled_as_over_grpc(http, demo):
    texts = [PROMPT + '[\n  {"name": "', '", "age": 27, "city": "']
    options = {"stop": '"', "logprobs": True}
    expected = demo.client.infill([texts[0], Hole(1), texts[1], Hole(9)], **options).fills
    parts = [demo.client.tokenize(texts[0]), {"hole": 1}, texts[1], {"hole": 9}]
    reply = http.post("/v1/infill", json={"parts": parts, **options}).json()
    assert [fill["text"] for fill in reply["fills"]] == ["Mia", "Tokyo"]
    assert [fill["fixed_at"] for fill in reply["fills"]] == [fill.fixed_at for fill in expected]
    assert reply["steps"] == expected[-1].stats.steps


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "parts"),
        ({"parts": ["no hole"]}, "parts"),
        ({"parts": ["a", {"hole": 0}]}, "parts[1]"),
        ({"parts": ["a", {"hole": 2**40}]}, "parts[1]"),
        ({"parts": ["a", {"gap": 1}]}, "parts[1]"),
        ({"parts": ["a", {"hole": 1}], "stream": True}, "stream"),
        ({"parts": ["a", {"hole": 1}], "max_tokens": 5}, "max_tokens"),
        ({"parts": ["a", {"hole": 1}], "drafts": True}, "drafts"),
    ],
)
def test_a_bad_infill_is_refused_by_its_field(http, body, field):
    response = http.post("/v1/infill", json=body)
    assert response.status_code == 400
    error = response.json()["error"]
    assert field in error["message"] and error["param"] == field.partition("[")[0]


@pytest.mark.parametrize(
    ("given", "is_kept"), [("my-id.7", True), ("a b", False), ("x" * 49, False)]
)
def test_a_callers_request_id_is_kept_if_it_is_plain(http, router, demo, given, is_kept):
    body = {"messages": user("Sort 5, 3")}
    response = http.post("/v1/chat/completions", json=body, headers={"x-request-id": given})
    request_id = response.headers["x-request-id"]
    assert (given in request_id) == is_kept
    wait_until(lambda: request_id in router.log and request_id in demo.shard.log)


def test_the_playgrounds_files_need_no_key_and_name_no_other_host(router):
    with http_client(router) as keyless:
        page = keyless.get("/")
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
        files = re.findall(r'(?:src|href)="([^"]+)"', page.text)
        assert {keyless.get(file).status_code for file in files} == {200}
        assert all(file.startswith("playground/") for file in files)
        for path in ("models", "__init__.py", "..%2F__init__.py"):
            assert keyless.get(f"/playground/{path}").status_code == 401


def test_a_flag_turns_the_playground_off(demo):
    with (
        Server("router", shard=demo.shard.address, http_port=0, playground=False) as router,
        http_client(router) as http,
    ):
        paths = ["/", "/playground/main.js", "/playground/models", "/v1/models"]
        assert [http.get(path).status_code for path in paths] == [404, 404, 404, 200]
