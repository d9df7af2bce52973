"""Tool calls and reasoning over gRPC and in batches."""

import json
import shutil

import jsonschema
import pytest
from tokenizers import Tokenizer

from demask import DemaskError
from demask_shard.models.loading.checkpoint import DEMO_MODEL
from demo.episodes import held_out_episodes
from demo.template import render_prompt
from tests.support.agent_model import (
    ABOUT_MIA,
    AFTER_RESULT,
    AFTER_THOUGHT,
    MIA,
    RESULT,
    SAVE,
    SORT,
    SUM,
    THOUGHT,
)
from tests.support.batches import jsonl, records_of
from tests.support.servers import Stack, run_demask, user

COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
ONLY_PAINT = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [PAINT]}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
TWO_CITIES = "What is the weather in Oslo and Lima?"


def calls_of(reply):
    functions = [call["function"] for call in reply.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_a_tool_loop_takes_two_turns(agent):
    messages = user(ABOUT_MIA)
    reply = agent.client.generate(messages, tools=[PAINT, SAVE])
    assert (calls_of(reply), reply.text, reply.finish_reason) == ([("save", MIA)], "", "tool_calls")
    messages += [
        {"role": "assistant", "tool_calls": reply.tool_calls},
        {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": RESULT},
    ]
    reply = agent.client.generate(messages, tools=[PAINT, SAVE])
    assert (calls_of(reply), reply.text, reply.finish_reason) == ([], AFTER_RESULT, "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_each_get_their_result(demo, choice):
    messages = user(TWO_CITIES)
    reply = demo.client.generate(messages, tools=[SAVE, WEATHER], tool_choice=choice)
    assert calls_of(reply) == [("get_weather", {"city": city}) for city in ("Oslo", "Lima")]
    messages.append({"role": "assistant", "tool_calls": reply.tool_calls})
    for call, result in zip(reply.tool_calls, ("snowy", "sunny, 24 degrees"), strict=True):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    reply = demo.client.generate(messages, tools=[SAVE, WEATHER])
    assert reply.text == "Weather in Oslo:\nsnowy\nWeather in Lima:\nsunny, 24 degrees"


def test_without_parallel_calls_the_first_ends_the_answer(demo):
    reply = demo.client.generate(user(TWO_CITIES), tools=[WEATHER], parallel_tool_calls=False)
    assert calls_of(reply) == [("get_weather", {"city": "Oslo"})]


def test_the_router_renders_the_prompt_that_the_demo_model_was_trained_on(demo):
    tokenizer = Tokenizer.from_file(str(DEMO_MODEL / "tokenizer.json"))
    for episode in held_out_episodes(10):
        expected = tokenizer.encode(render_prompt(episode.question(), episode.tools)).ids
        assert demo.client.tokenize(episode.question(), tools=episode.tools) == expected


def test_a_template_without_tools_refuses_them(tmp_path):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with Stack(model=str(folder)) as stack, pytest.raises(DemaskError, match="no tools") as raised:
        stack.client.generate(user(TWO_CITIES), tools=[WEATHER])
    assert (raised.value.code.name, raised.value.field) == ("INVALID_ARGUMENT", "tools")


def test_an_answer_goes_on_from_the_final_message(demo):
    messages = [*user(ABOUT_MIA), {"role": "assistant", "content": '[{"city":"Tokyo","job'}]
    reply = demo.client.generate(messages, continue_final_message=True)
    assert json.loads(messages[-1]["content"] + reply.text) == MIA["people"]


@pytest.mark.parametrize("prompt", [ABOUT_MIA, SUM])
def test_a_stream_and_a_batch_agree_with_the_reply(agent, prompt):
    options = {"tools": [SAVE], "seed": 1}
    reply = agent.client.generate(user(prompt), **options)
    events = list(agent.client.stream(user(prompt), **options))
    assert "".join(event.text for event in events) == reply.text
    assert "".join(event.reasoning for event in events) == reply.reasoning
    assert [call for event in events for call in event.tool_calls] == reply.tool_calls
    assert [token for event in events for token in event.token_ids] == reply.token_ids

    line = jsonl({"prompt": prompt, **options})
    result = run_demask("generate", input="-", stdin=line, address=agent.address)
    [record] = records_of(result.stdout)
    assert record.get("tool_calls", []) == reply.tool_calls
    assert record.get("reasoning", "") == reply.reasoning


def test_reasoning_comes_apart_for_a_caller_that_expects_it(agent):
    reply = agent.client.generate(user(SUM), chat_template_kwargs={})
    assert (reply.reasoning, reply.text) == (THOUGHT, AFTER_THOUGHT)
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens
    plain = agent.client.generate(user(SUM))
    assert (plain.reasoning, plain.text) == ("", f"<think>{THOUGHT}\n</think>\n\n{AFTER_THOUGHT}")


def test_a_constraint_holds_for_the_content_and_leaves_the_thinking_free(agent):
    reply = agent.client.generate(user(SUM), regex=r"The answer is [0-9]{2}!")
    assert (reply.reasoning, reply.text) == (THOUGHT, "The answer is 25!")
    off = {"enable_thinking": False}
    reply = agent.client.generate(user(SUM), choice=["25"], chat_template_kwargs=off)
    assert (reply.reasoning, reply.text) == ("", "25")


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [PAINT], "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": [SAVE, PAINT], "tool_choice": PAINT},
    ],
)
def test_a_forced_call_fits_its_schema_whatever_the_model_wants(agent, options):
    reply = agent.client.generate(user(SORT), **options)
    [(name, arguments)] = calls_of(reply)
    assert (name, reply.finish_reason) == ("paint", "tool_calls")
    jsonschema.validate(arguments, COLOUR)


@pytest.mark.parametrize("choice", ["none", ONLY_PAINT])
def test_a_call_that_is_not_allowed_stays_text(agent, choice):
    reply = agent.client.generate(user(ABOUT_MIA), tools=[SAVE, PAINT], tool_choice=choice)
    assert (reply.tool_calls, reply.finish_reason) == ([], "stop")
    call = json.dumps({"name": "save", "arguments": MIA})
    assert reply.text == f"<tool_call>{call}</tool_call>"


@pytest.mark.parametrize(("allowed", "calls"), [(SAVE, [("save", MIA)]), (PAINT, [])])
def test_allowed_tools_narrows_the_offer_over_grpc_and_responses(agent, api, allowed, calls):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [allowed]}}
    reply = agent.client.generate(user(ABOUT_MIA), tools=[SAVE, PAINT], tool_choice=choice)
    assert calls_of(reply) == calls

    tools = [{"type": "function", **tool["function"]} for tool in (SAVE, PAINT)]
    named = {"type": "function", "name": allowed["function"]["name"]}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [named]}
    output = api.responses.create(input=ABOUT_MIA, tools=tools, tool_choice=choice).output
    assert [item.type for item in output] == ["function_call" if calls else "message"]


def test_a_call_that_max_tokens_cuts_short_stays_text(agent):
    reply = agent.client.generate(user(ABOUT_MIA), tools=[SAVE], max_tokens=6)
    assert (reply.tool_calls, reply.finish_reason) == ([], "length")
    assert reply.text.startswith("<tool_call>")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": [SAVE, SAVE]}, "tools[1]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [SAVE], "tool_choice": PAINT}, "tool_choice"),
        ({"tools": [SAVE | {"strict": True}]}, "tools[0].function.strict"),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, "tools[0].function.parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_bad_tools_are_refused_by_name(agent, options, field):
    with pytest.raises(DemaskError) as raised:
        agent.client.generate(user(SUM), **options)
    assert raised.value.code.name == "INVALID_ARGUMENT"
    assert raised.value.field.startswith(field)
