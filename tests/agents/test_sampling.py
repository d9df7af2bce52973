"""Sampling options through a router."""

import pytest

from demask import DemaskError, Hole
from demo.tokenizer import MASK_ID
from tests.sampling.test_steering import EVERYTHING
from tests.support.agent_model import SORT, SORTED
from tests.support.checkpoints import random_prompt, reference_flags
from tests.support.servers import Stack, user


def test_http_ranks_the_tokens_that_grpc_ranks(agent, api):
    comma = agent.client.tokenize(",")[0]
    options = {"temperature": 2, "seed": 3, "top_p": 0.9, "frequency_penalty": 1, "max_tokens": 6}
    options["logit_bias"] = {str(comma): -100}
    expected = agent.client.generate(user(SORT), top_logprobs=4, min_tokens=6, **options)
    options["extra_body"] = {"min_tokens": 6}
    assert comma not in expected.token_ids
    assert any(comma in top for top in expected.top_logprobs)

    fields = {"model": "agent", "messages": user(SORT), "logprobs": True, "top_logprobs": 4}
    chunks = api.chat.completions.create(**fields, **options, stream=True)
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    prompt = agent.client.tokenize(user(SORT))
    [choice] = api.completions.create(model="agent", prompt=prompt, logprobs=4, **options).choices
    for index, top in enumerate(expected.top_logprobs):
        ranked = {agent.client.detokenize([token_id]): top[token_id] for token_id in top}
        listed = {each.token: each.logprob for each in entries[index].top_logprobs}
        assert list(listed.values()) == pytest.approx(list(top.values()), abs=1e-3)
        assert ranked.keys() - {""} <= listed.keys() <= choice.logprobs.top_logprobs[index].keys()


def test_what_cannot_change_the_answer_changes_nothing(agent):
    idle = {"top_p": 0.1, "top_k": -1, "repetition_penalty": 1, "logit_bias": {}, "min_tokens": 0}
    assert agent.client.generate(user(SORT), **idle).text == SORTED


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 1.5},
        {"top_k": -2},
        {"min_p": float("nan")},
        {"repetition_penalty": 0},
        {"top_logprobs": 21},
        {"top_logprobs": -1},
        {"min_tokens": 9, "max_tokens": 8},
        {"min_tokens": 1, "regex": "a"},
        {"logit_bias": {1024: 1}},
        {"logit_bias": {MASK_ID: 1}},
        {"logit_bias": {5: float("nan")}},
        {"logit_bias": {5: 101}},
        {"logit_bias": {"five": 1}},
        {"logit_bias": [5]},
        {"logit_bias": dict.fromkeys(range(2000), 1)},
    ],
)
def test_a_bad_value_is_refused_by_name(agent, options):
    with pytest.raises(DemaskError) as raised:
        agent.client.generate(user(SORT), **options)
    assert (raised.value.code.name, raised.value.field) == ("INVALID_ARGUMENT", next(iter(options)))


@pytest.mark.slow
def test_a_default_min_tokens_gives_way_to_the_request():
    with Stack(min_tokens=30) as stack:
        assert len(stack.client.generate(user(SORT), max_tokens=40).token_ids) >= 30
        assert len(stack.client.generate(user(SORT), max_tokens=20).token_ids) == 20
        assert stack.client.generate(user(SORT), min_tokens=0).text == SORTED
        assert stack.client.generate(user(SORT), choice=["a"]).text == "a"
        assert stack.client.infill(["Sort", Hole(2)], ignore_eos=True).fills[0].token_ids


@pytest.mark.slow
def test_two_ranks_and_a_failover_give_the_answer_of_one_rank(reference):
    options = EVERYTHING | {"seed": 5, "max_tokens": 200, "ignore_eos": True}
    expected = reference.client.generate(random_prompt(8), **options)
    with Stack(2, tp=2, **reference_flags("llada2")) as stack:
        stream = stack.client.stream(random_prompt(8), **options)
        events = [next(stream)]
        stack.busy_shard().process.kill()
        events += stream
    assert events[-1].failovers == 1
    assert [token_id for event in events for token_id in event.token_ids] == expected.token_ids
    likeliest = [max(top.values()) for event in events for top in event.top_logprobs]
    assert likeliest == pytest.approx(
        [max(top.values()) for top in expected.top_logprobs], abs=1e-2
    )
