"""Score over gRPC, and `echo` over HTTP."""

import asyncio

import openai
import pytest

from demask import AsyncClient, DemaskError
from demo.template import render_prompt
from tests.support.agent_model import SORT, SORTED
from tests.support.servers import user

PROMPT = render_prompt(user(SORT), tools=[])
WRONG = "7, 42, 15, 93"


@pytest.mark.parametrize("options", [{}, {"method": "elbo", "samples": 8}])
def test_the_right_answer_is_likely_and_a_wrong_one_is_not(agent, options):
    right, wrong = (agent.client.score(user(SORT), text, **options) for text in (SORTED, WRONG))
    assert wrong.logprob < -5 < -0.1 < right.logprob
    assert right.token_ids == agent.client.tokenize(SORTED)
    assert right.logprob == pytest.approx(sum(right.token_logprobs))
    assert right.usage.prompt_tokens == len(agent.client.tokenize(PROMPT))


def test_a_seed_fixes_the_bound_whatever_form_the_texts_have(agent):
    async def by_ids(seed):
        prompt, continuation = map(agent.client.tokenize, (PROMPT, WRONG))
        async with AsyncClient(agent.address) as client:
            return await client.score(prompt, continuation, method="elbo", samples=4, seed=seed)

    by_text = agent.client.score(user(SORT), WRONG, method="elbo", samples=4)
    assert asyncio.run(by_ids(0)).logprob == pytest.approx(by_text.logprob, abs=1e-3)
    assert asyncio.run(by_ids(-1)).logprob != pytest.approx(by_text.logprob, abs=1e-3)


@pytest.mark.parametrize(
    ("continuation", "options", "field"),
    [
        ("", {}, "continuation"),
        ([1], {}, "continuation"),
        ([1024], {}, "continuation"),
        ([5] * 2048, {}, "continuation"),
        (user("a"), {}, "continuation"),
        (None, {}, "continuation"),
        ("a", {"method": "exactly"}, "method"),
        ("a", {"samples": 4}, "samples"),
        ("a", {"method": "elbo", "samples": 0}, "samples"),
        ("a", {"method": "elbo", "samples": 10**5}, "samples"),
        ("a", {"method": "elbo", "top_logprobs": 1}, "top_logprobs"),
        ("a", {"top_logprobs": 21}, "top_logprobs"),
        ("a", {"temperature": 0.5}, "temperature"),
        ("a", {"max_tokens": 4}, "max_tokens"),
    ],
)
def test_what_cannot_be_scored_is_refused_by_name(agent, continuation, options, field):
    with pytest.raises(DemaskError) as raised:
        agent.client.score(PROMPT, continuation, **options)
    assert (raised.value.code.name, raised.value.field) == ("INVALID_ARGUMENT", field)


def test_echo_scores_the_prompt_and_keeps_an_entry_for_an_answer_that_stops_at_once(agent, api):
    token_ids = agent.client.tokenize(PROMPT + SORTED)
    expected = agent.client.score(PROMPT, SORTED)
    fields = {"model": "agent", "echo": True, "logprobs": 1, "max_tokens": 1}
    reply = api.completions.create(prompt=[token_ids, [5]], **fields)
    long, short = (choice.logprobs for choice in reply.choices)
    assert reply.choices[0].text == "".join(long.tokens) == PROMPT + SORTED
    assert (len(long.tokens), long.token_logprobs[0], long.top_logprobs[0]) == (
        len(token_ids) + 1,
        None,
        None,
    )
    scored = slice(-1 - len(expected.token_ids), -1)
    assert long.token_logprobs[scored] == pytest.approx(expected.token_logprobs, abs=1e-3)
    assert [max(top.values()) for top in long.top_logprobs[scored]] == long.token_logprobs[scored]
    assert (len(short.tokens), reply.usage.prompt_tokens) == (2, len(token_ids) + 1)


@pytest.mark.parametrize(("max_tokens", "answer"), [(0, ""), (64, SORTED)])
def test_a_stream_echoes_once_and_its_offsets_count_the_prompt(api, max_tokens, answer):
    fields = {"model": "agent", "prompt": PROMPT, "echo": True, "max_tokens": max_tokens, "n": 2}
    assert [each.text for each in api.completions.create(**fields).choices] == [PROMPT + answer] * 2
    chunks = api.completions.create(**fields, logprobs=0, stream=True)
    parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    text = "".join(part.text for part in parts)
    assert (text, parts[-1].finish_reason) == (PROMPT + answer, "stop" if answer else "length")
    for part in parts:
        for token, offset in zip(part.logprobs.tokens, part.logprobs.text_offset, strict=True):
            assert text[offset:].startswith(token)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5, 10**6]},
        {"prompt": ""},
        {"prompt": "a", "suffix": "b"},
        {"prompt": "a", "extra_body": {"regex": "("}},
    ],
)
def test_a_bad_echo_gets_400(api, fields):
    with pytest.raises(openai.BadRequestError):
        api.completions.create(model="agent", echo=True, logprobs=1, max_tokens=0, **fields)
