"""Tools, reasoning and typed output through OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.support.agent_model import (
    ABOUT_MIA,
    AFTER_RESULT,
    AFTER_THOUGHT,
    MIA,
    PARAMETERS,
    RESULT,
    SAVE,
    SORT,
    SORTED,
    SUM,
    THOUGHT,
)
from tests.support.servers import Server, user

MODEL = "agent"
RESPONSES_SAVE = {"type": "function", "name": "save", "parameters": PARAMETERS, "strict": True}
ANTHROPIC_SAVE = {"name": "save", "input_schema": PARAMETERS}


class Verdict(pydantic.BaseModel):
    is_sorted: bool


@pytest.fixture(scope="module")
def messages_api(agent):
    base_url = agent.router.http_url.removesuffix("/v1")
    with anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0) as client:
        yield client.messages


def chat(api, stream, **fields):
    if not stream:
        return api.chat.completions.create(model=MODEL, **fields).choices[0]
    with api.chat.completions.stream(model=MODEL, **fields) as events:
        return events.get_final_completion().choices[0]


def respond(api, stream, **fields):
    if not stream:
        return api.responses.create(model=MODEL, **fields)
    with api.responses.stream(model=MODEL, **fields) as events:
        return events.get_final_response()


def message(messages_api, stream, **fields):
    fields = {"model": MODEL, "max_tokens": 200, **fields}
    if not stream:
        return messages_api.create(**fields)
    with messages_api.stream(**fields) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_chat_completions(api, stream):
    tools = [{"type": "function", "function": SAVE["function"] | {"strict": True}}]
    first = chat(api, stream, messages=user(ABOUT_MIA), tools=tools)
    [call] = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("save", MIA)
    assert first.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(api, stream, messages=[*user(ABOUT_MIA), first.message, result], tools=tools)
    assert (second.message.content, second.finish_reason) == (AFTER_RESULT, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_responses(api, stream):
    first = respond(api, stream, input=ABOUT_MIA, tools=[RESPONSES_SAVE])
    [call] = first.output
    assert (call.name, json.loads(call.arguments), first.status) == ("save", MIA, "completed")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = respond(api, stream, input=[*user(ABOUT_MIA), call, result], tools=[RESPONSES_SAVE])
    assert second.output_text == AFTER_RESULT


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_messages(messages_api, stream):
    first = message(messages_api, stream, messages=user(ABOUT_MIA), tools=[ANTHROPIC_SAVE])
    [call] = first.content
    assert (call.name, call.input, first.stop_reason) == ("save", MIA, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*user(ABOUT_MIA), {"role": "assistant", "content": first.content}, *user([result])]
    second = message(messages_api, stream, messages=history, tools=[ANTHROPIC_SAVE])
    assert (second.content[0].text, second.stop_reason) == (AFTER_RESULT, "end_turn")


@pytest.mark.parametrize("stream", [False, True])
def test_each_dialect_has_reasoning_apart_and_takes_it_back(api, messages_api, stream):
    extra = {"chat_template_kwargs": {}}
    turn = chat(api, stream, messages=user(SUM), extra_body=extra).message
    assert (turn.reasoning, turn.content) == (THOUGHT, AFTER_THOUGHT)
    history = [*user(SUM), turn, *user(SORT)]
    assert chat(api, stream, messages=history).message.content == SORTED

    response = respond(api, stream, input=SUM)
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, AFTER_THOUGHT)
    history = [*user(SUM), *response.output, *user(SORT)]
    assert respond(api, stream, input=history).output_text == SORTED

    thinking, text = message(messages_api, stream, messages=user(SUM)).content
    assert (thinking.thinking, text.text) == (THOUGHT, AFTER_THOUGHT)
    history = [*user(SUM), {"role": "assistant", "content": [thinking, text]}, *user(SORT)]
    assert message(messages_api, stream, messages=history).content[0].text == SORTED


def test_each_client_parses_typed_output(api, messages_api):
    fields = {"model": MODEL, "messages": user(SORT)}
    completion = api.chat.completions.parse(**fields, response_format=Verdict)
    response = api.responses.parse(model=MODEL, input=SORT, text_format=Verdict)
    reply = messages_api.parse(**fields, max_tokens=1000, output_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    assert completion.choices[0].message.parsed == response.output_parsed == reply.parsed_output


def test_each_dialect_says_how_its_answer_ended(api, messages_api):
    response = api.responses.create(model=MODEL, input=SORT, max_output_tokens=1)
    type(response).model_validate(response.to_dict())
    assert (response.output_text, response.status) == ("7", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"

    cut = message(messages_api, False, messages=user(SORT), max_tokens=1)
    assert (cut.content[0].text, cut.stop_reason) == ("7", "max_tokens")
    stopped = message(messages_api, True, messages=user(SORT), stop_sequences=[", 42"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("7, 15", ", 42")
    counted = messages_api.count_tokens(model=MODEL, messages=user(SORT))
    assert counted.input_tokens == response.usage.input_tokens


def test_anthropics_client_brings_its_key_in_its_own_header(agent):
    keys = {"DEMASK_API_KEY": "right"}
    with Server("router", keys, shard=(agent.shard.address,), http_port=0) as router:
        base_url = router.http_url.removesuffix("/v1")
        with anthropic.Anthropic(base_url=base_url, api_key="right") as client:
            reply = message(client.messages, False, messages=user(SORT))
            assert reply.content[0].text == SORTED
            with pytest.raises(anthropic.AuthenticationError):
                message(client.with_options(api_key="wrong").messages, False, messages=user(SORT))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("tools", [{"type": "web_search"}]),
        ("input", [{"type": "item_reference", "id": "x"}]),
        ("max_output_tokens", 5000),
        ("text", {"format": {"type": "json_schema", "schema": {"not": {}}}}),
        ("reasoning", {"effort": "high"}),
    ],
)
def test_responses_refuses_in_its_own_terms(api, field, value):
    with pytest.raises(openai.BadRequestError) as raised:
        api.responses.create(model=MODEL, input=SUM, extra_body={field: value})
    assert raised.value.param == field
    assert field in raised.value.body["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("stop_sequences", ["x" * 1000]),
        ("messages", user([{"type": "image", "source": {}}])),
        ("thinking", {"type": "enabled", "budget_tokens": 1024}),
        ("tool_choice", {"type": "any"}),
    ],
)
def test_messages_refuses_in_anthropics_shape(messages_api, field, value):
    with pytest.raises(anthropic.BadRequestError) as raised:
        message(messages_api, False, messages=user(SUM), extra_body={field: value})
    assert raised.value.body["type"] == "error"
    assert field in raised.value.body["error"]["message"]
