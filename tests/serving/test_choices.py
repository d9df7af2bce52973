"""HTTP calls with several choices, on a shard that has room for two requests."""

import openai
import pytest

from tests.support.servers import Stack, user, wait_until

CALL = {"model": "demask-demo", "messages": user("Sort 5, 3, 9, 1"), "temperature": 1.5, "seed": 1}
ENDLESS = {"max_tokens": 1900, "ignore_eos": True, "rule": "fixed", "steps": 32}


@pytest.fixture(scope="module")
def stack():
    with Stack(1, {"http_port": 0}, max_running=1, max_waiting=1) as stack:
        yield stack


@pytest.fixture(scope="module")
def chat(stack):
    with openai.OpenAI(base_url=stack.router.http_url, api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def test_choices_first_appear_in_index_order(chat):
    with chat.stream(n=4, logprobs=True, **CALL) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        choices = stream.get_final_completion().choices
    assert [chunk.choices[0].index for chunk in chunks[:4]] == [0, 1, 2, 3]
    for choice in choices:
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_more_choices_than_the_fleet_holds_are_served_in_turns(chat, stack):
    reply = chat.create(n=12, max_tokens=8, **CALL)
    expected = [
        stack.client.generate(CALL["messages"], max_tokens=8, temperature=1.5, seed=1 + index).text
        for index in range(12)
    ]
    assert [choice.message.content for choice in reply.choices] == expected


def test_a_fleet_that_others_have_filled_refuses_the_call(chat, stack):
    with chat.create(n=2, stream=True, extra_body=ENDLESS, **CALL):
        wait_until(lambda: stack.shard.load().waiting == 1)
        with pytest.raises(openai.RateLimitError):
            chat.create(n=12, **CALL)
    stack.shard.wait_idle()
