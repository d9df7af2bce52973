"""Schemas, tools and infilling on the demo model, in bfloat16."""

import json

import pytest

from demask import Hole
from demo.template import render_prompt
from tests.support.agent_model import ABOUT_MIA, MIA, SAVE
from tests.support.grammars import PERSON
from tests.support.servers import Stack, user

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def stack():
    with Stack(device="cuda", kv_tokens=65536) as stack:
        yield stack


def test_a_schema_gives_the_right_answer_with_the_same_bits_in_company(stack):
    reversed_keys = PERSON | {"properties": dict(reversed(PERSON["properties"].items()))}
    requests = [
        (
            user(ABOUT_MIA),
            {"json_schema": schema, "logprobs": True, "seed": seed, "temperature": 0.3},
        )
        for seed, schema in enumerate([PERSON, reversed_keys] * 4)
    ]
    alone = [stack.client.generate(prompt, **options) for prompt, options in requests]
    assert [json.loads(reply.text) for reply in alone] == MIA["people"] * len(requests)
    for reply, expected in zip(stack.generate_all(requests), alone, strict=True):
        assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)


def test_a_forced_call_has_the_right_arguments(stack):
    [call] = stack.client.generate(user(ABOUT_MIA), tools=[SAVE], tool_choice="required").tool_calls
    assert json.loads(call["function"]["arguments"]) == MIA


def test_holes_are_filled(stack):
    prompt = render_prompt(user(ABOUT_MIA), tools=[])
    parts = [prompt, '[\n  {"name": "', Hole(1), '", "age": 27, "city": "', Hole(1)]
    assert [fill.text for fill in stack.client.infill(parts).fills] == ["Mia", "Tokyo"]
