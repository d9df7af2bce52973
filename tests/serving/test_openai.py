"""The HTTP front, mostly through OpenAI's own client."""

import http.client
import json
import time
from urllib.parse import urlsplit

import openai
import pytest

from tests.support.servers import Stack, user, wait_until

MODEL = "demask-demo"
SUM = user("What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?")
ENDLESS = {"max_tokens": 1900, "ignore_eos": True, "rule": "fixed", "steps": 32}


@pytest.fixture(scope="module")
def stack():
    with Stack(
        1, {"http_port": 0, "max_requests": 8, "max_connection_age": 1, "metrics_port": 0}
    ) as stack:
        yield stack


@pytest.fixture(scope="module")
def api(stack):
    with openai.OpenAI(base_url=stack.router.http_url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def expected(stack):
    return stack.client.generate(SUM, logprobs=True)


@pytest.fixture
def connection(stack):
    connection = http.client.HTTPConnection(urlsplit(stack.router.http_url).netloc)
    yield connection
    connection.close()


def test_models(api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.NotFoundError, match="'gpt-4' is not served") as raised:
        api.chat.completions.create(model="gpt-4", messages=SUM)
    assert raised.value.code == "model_not_found"


def test_a_chat_equals_the_answer_over_grpc(api, stack, expected):
    reply = api.chat.completions.create(model=MODEL, messages=SUM, logprobs=True, top_logprobs=1)
    type(reply).model_validate(reply.to_dict())
    wait_until(lambda: reply.id in stack.router.log)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected.text,
        "stop",
    )
    assert "".join(entry.token for entry in choice.logprobs.content) == expected.text
    assert [entry.top_logprobs[0].logprob for entry in choice.logprobs.content] == pytest.approx(
        expected.logprobs
    )
    assert reply.usage.total_tokens == expected.usage.prompt_tokens + len(expected.token_ids)


def test_a_streamed_chat_comes_in_blocks_and_ends_with_usage(api, expected):
    stream = api.chat.completions.create(
        model=MODEL, messages=SUM, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (
        len(chunks) - 1
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        "stop"
    ]
    assert len(chunks) > 3
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client says so of the whole route
def test_completions_take_text_ids_and_lists_of_them(api, stack, expected):
    token_ids = stack.client.tokenize(SUM)
    raw = stack.client.detokenize(token_ids, keep_control_tokens=True)
    for prompt, count in ((raw, 1), (token_ids, 1), ([raw, raw], 2), ([token_ids] * 3, 3)):
        reply = api.completions.create(model=MODEL, prompt=prompt, max_tokens=128)
        assert [(choice.index, choice.text) for choice in reply.choices] == [
            (n, expected.text) for n in range(count)
        ]
        assert reply.usage.prompt_tokens == count * len(token_ids)
    chunks = [
        chunk.choices[0]
        for chunk in api.completions.create(model=MODEL, prompt=raw, stream=True, logprobs=0)
    ]
    assert "".join(chunk.text for chunk in chunks) == expected.text
    for chunk in chunks:
        assert all(map(expected.text.startswith, chunk.logprobs.tokens, chunk.logprobs.text_offset))


def test_seeded_choices_differ_from_each_other_and_repeat_when_streamed(api, expected):
    arguments = {
        "model": MODEL,
        "messages": SUM,
        "n": 3,
        "seed": 7,
        "temperature": 8,
        "max_completion_tokens": 12,
    }
    reply, streamed = api.chat.completions.create(**arguments), ["", "", ""]
    for chunk in api.chat.completions.create(stream=True, **arguments):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert [choice.message.content for choice in reply.choices] == streamed
    assert len(set(streamed)) == 3
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens


def test_parts_stops_neutral_values_and_diffusion_settings(api):
    parts = [{"type": "text", "text": text} for text in ("What is 17 + 8", " - 5?")]
    neutral = {
        "top_p": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0.0,
        "logit_bias": {},
        "user": "u",
        "tools": None,
    }
    reply = api.chat.completions.create(
        model=MODEL,
        messages=user(parts),
        stop="\n",
        extra_body={"rule": "fixed", "steps": 32},
        **neutral,
    )
    assert reply.choices[0].message.content == "Step 1: 17 + 8 = 25"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("frequency_penalty", 3),
        ("echo", True),
        ("response_format", {"type": "xml"}),
        ("tools", [{"type": "function"}]),
        ("top_logprobs", 5),
        ("made_up", 1),
        ("n", 0),
        ("n", "2"),
        ("n", 9),
        ("stop", {"a": 1}),
        ("temperature", True),
        ("max_completion_tokens", 5000),
        ("temperature", -1),
        ("temperature", "hot"),
        ("max_tokens", 5000),
        ("steps", 4),
        ("stop", 5),
        ("messages", []),
        ("messages", user([{"type": "image_url", "image_url": {"url": "x"}}])),
        ("messages", [{"role": "wizard", "content": "x"}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, stream, field, value):
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(
            model=MODEL, messages=SUM, stream=stream, extra_body={field: value}
        )
    assert (raised.value.param, raised.value.type) == (field, "invalid_request_error")
    assert field in raised.value.body["message"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400),
        ("POST", "/v1/completions", b'{"prompt": "x", "temperature": NaN}', 400),
        ("POST", "/v1/completions", b'{"prompt": "x", "logprobs": 21}', 400),
        pytest.param("POST", "/v1/completions", b" " * (5 << 20), 413, id="oversized"),
        ("GET", "/v1/completions", None, 405),
        ("GET", "/v1/embeddings", None, 404),
    ],
)
def test_every_error_has_openais_shape(connection, method, path, body, status):
    connection.request(method, path, body)
    response = connection.getresponse()
    assert (response.status, set(json.load(response)["error"])) == (
        status,
        {"message", "type", "param", "code"},
    )


def test_a_full_router_answers_429_and_keeps_none_of_the_calls_choices(api, stack):
    other = stack.client.stream([5], **ENDLESS)
    next(other)
    with pytest.raises(openai.RateLimitError):
        api.chat.completions.create(model=MODEL, messages=SUM, n=8, extra_body=ENDLESS)
    other.close()
    stack.shard.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_the_work(stack, connection, stream):
    def cancelled():
        return stack.router.metrics().get("demask_router_requests_total cancelled", 0)

    before = cancelled()
    connection.request(
        "POST",
        "/v1/chat/completions",
        json.dumps({"messages": SUM, "stream": stream, "n": 2, **ENDLESS}),
    )
    wait_until(lambda: stack.shard.load().running == 2)
    connection.close()
    stack.shard.wait_idle()
    assert cancelled() == before + 2


def test_an_old_connection_is_asked_to_close(connection):
    def closes():
        connection.request("GET", "/health")
        response = connection.getresponse()
        assert json.load(response) == {"ready": True}
        return response.will_close

    assert not closes()
    time.sleep(1.1)
    assert closes()
