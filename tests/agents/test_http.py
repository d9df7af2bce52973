"""What the HTTP front has beside the dialects, and what demask adds to them."""

import http.client
import json
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openapi_spec_validator import validate

from tests.support.agent_model import ABOUT_MIA, PARAMETERS, SAVE, SORT
from tests.support.servers import user

MODEL = "agent"
ORIGIN = "https://app.example.com"
CALL = {"id": "1", "type": "function", "function": {"name": "save", "arguments": "{}"}}
# For each route that takes one, a good body with as many kinds of field as it can have.
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "tool_calls": [CALL], "reasoning": "Hm"},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": ABOUT_MIA}]},
        ],
        "tools": [SAVE],
        "tool_choice": {"type": "function", "function": {"name": "save"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}},
        "chat_template_kwargs": {"enable_thinking": False},
        "logprobs": True,
        "max_tokens": 1,
    },
    "/v1/completions": {
        "prompt": [[5, 6], "Hi"],
        "structured_outputs": {"choice": ["a"]},
        "return_token_ids": True,
        "logit_bias": {"5": 1},
        "logprobs": 2,
        "max_tokens": 1,
    },
    "/v1/infill": {"parts": ["Hi", [5, 6], {"hole": 1}], "stop": "a", "logprobs": True},
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "save", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": SORT},
        ],
        "tools": [{"type": "function", "name": "save", "parameters": {"type": "object"}}],
        "text": {"format": {"type": "json_object"}},
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "save", "input": {}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "1", "content": SORT}]),
        ],
        "tools": [{"name": "save", "input_schema": PARAMETERS}],
        "tool_choice": {"type": "any"},
        "max_tokens": 1,
    },
    "/v1/messages/count_tokens": {"messages": user(SORT), "thinking": {"type": "disabled"}},
    "/tokenize": {"messages": user(SORT), "tools": [SAVE], "return_token_strs": True},
    "/detokenize": {"tokens": [5, 6]},
}
ODD_VALUES = [None, True, -1, 2**70, 0.5, "", "x", "\ud800", [], [[]], [{}], {}, {"type": []}]


@contextmanager
def calling(stack, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(urlsplit(stack.router.http_url).netloc)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        yield connection.getresponse()


def post(stack, path, body):
    with calling(stack, "POST", path, body) as response:
        return response.status, json.load(response)


def with_one_value_replaced(value, data):
    if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 3)) == 0:
        return data.draw(st.sampled_from(ODD_VALUES))
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = with_one_value_replaced(value[key], data)
    return changed


def test_the_openapi_document_is_valid_and_describes_real_calls(agent):
    with calling(agent, "GET", "/openapi.json") as response:
        document = json.load(response)
    validate(document)
    assert {path for path, item in document["paths"].items() if "post" in item} == BODIES.keys()

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    for path, body in BODIES.items():
        operation = document["paths"][path]["post"]
        status, reply = post(agent, path, body)
        assert status == 200, reply
        check(body, operation["requestBody"])
        check(reply, operation["responses"]["200"])
        check(post(agent, path, {"made_up": 1})[1], operation["responses"]["default"])
    assert "threshold" in document["components"]["schemas"]["ChatBody"]["properties"]


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=100)
@given(data=st.data())
def test_no_odd_value_in_a_body_is_the_servers_fault(agent, path, data):
    body = BODIES[path]
    # Without a limit, an answer would take long.
    name = data.draw(st.sampled_from([name for name in body if not name.startswith("max_")]))
    status, reply = post(agent, path, body | {name: with_one_value_replaced(body[name], data)})
    assert status in (200, 400), reply


def test_tokenize_and_detokenize_agree_with_grpc(agent):
    _, chat = post(agent, "/tokenize", {"messages": user(SORT), "return_token_strs": True})
    assert chat["tokens"] == agent.client.tokenize(user(SORT))
    assert chat["count"] == len(chat["tokens"]) == len(chat["token_strs"])
    _, text = post(agent, "/detokenize", {"tokens": chat["tokens"]})
    assert text["prompt"] == f"<role>HUMAN</role>{SORT}<|role_end|><role>ASSISTANT</role>"
    assert post(agent, "/tokenize", text)[1]["tokens"] == chat["tokens"]


def test_ids_steps_seed_and_drafts_come_over_http(agent, api):
    options = {"rule": "fixed", "steps": 16, "seed": 7}
    expected = agent.client.generate(user(SORT), logprobs=True, **options)
    fields = {"model": MODEL, "messages": user(SORT), "logprobs": True}
    extra = options | {"return_token_ids": True}
    [choice] = api.chat.completions.create(**fields, extra_body=extra).choices
    assert (choice.token_ids, choice.fixed_at) == (expected.token_ids, expected.fixed_at)
    assert (choice.steps, choice.seed) == (expected.stats.steps, 7)
    assert choice.prompt_token_ids == agent.client.tokenize(user(SORT))

    chunks = api.chat.completions.create(**fields, stream=True, extra_body=extra | {"drafts": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [token for choice in choices for token in choice.token_ids] == expected.token_ids
    assert any(any(choice.draft["masked"]) for choice in choices if hasattr(choice, "draft"))


def test_a_choice_names_the_stop_string_that_cut_it(api):
    [choice] = api.chat.completions.create(model=MODEL, messages=user(SORT), stop=", 42").choices
    assert (choice.message.content, choice.stop_reason) == ("7, 15", ", 42")


@pytest.mark.parametrize("origin", [ORIGIN, "https://other.example.com"])
def test_only_a_listed_origin_may_call_from_a_browser(agent, origin):
    allowed = origin if origin == ORIGIN else None
    question = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    with calling(agent, "OPTIONS", "/v1/messages", **question) as response:
        assert response.status == (204 if allowed else 405)
        assert response.headers["Access-Control-Allow-Origin"] == allowed
    stream = {"prompt": "Hi", "max_tokens": 1, "stream": True}
    for body in (stream, {"made_up": 1}):
        with calling(agent, "POST", "/v1/completions", body, Origin=origin) as response:
            assert response.headers["Access-Control-Allow-Origin"] == allowed


def test_a_silent_stream_is_kept_alive_by_comments(agent):
    body = {"messages": user(SORT), "stream": True}
    connection = http.client.HTTPConnection(urlsplit(agent.router.http_url).netloc)
    with closing(connection):
        with agent.shard.engine_frozen():
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            response = connection.getresponse()
            assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        assert response.read().endswith(b"data: [DONE]\n\n")
