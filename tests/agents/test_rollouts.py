"""Groups of answers, and the rest of the last block."""

import pytest

from demask import DemaskError, Hole
from tests.support.agent_model import SORT
from tests.support.checkpoints import EOS, MASK, random_prompt
from tests.support.engines import logits_of, make_engine
from tests.support.servers import user

SAMPLED = {"temperature": 1.0, "rule": "fixed", "steps": 4, "ignore_eos": True}


def test_reply_i_is_that_of_the_seed_plus_i_and_one_reads_the_prompt(reference):
    prompt, options = random_prompt(70, seed=16), SAMPLED | {"max_tokens": 20}
    group = reference.client.generate_group(prompt, n=4, seed=5, cache_salt="group", **options)
    alone = [reference.client.generate(prompt, seed=5 + i, **options) for i in range(4)]
    assert [(r.seed, r.token_ids) for r in group] == [(r.seed, r.token_ids) for r in alone]
    assert len({tuple(reply.token_ids) for reply in group}) == 4
    assert sorted(reply.usage.cached_tokens for reply in group) == [0, 64, 64, 64]
    assert group[0].tail is None


@pytest.mark.parametrize(
    "ending", [{"max_tokens": 30}, {}, {"include_stop": True}, {"early_stop": False}]
)
def test_a_trainer_can_replay_every_step_from_a_reply_and_its_tail(reference, ending):
    prompt, options = random_prompt(21), SAMPLED | {"seed": 3, "max_tokens": 75}
    whole = reference.client.generate(prompt, **options).token_ids
    stop_id = next(each for each in whole[15:] if whole.count(each) == 1)
    options |= {"stop_token_ids": [EOS if "max_tokens" in ending else stop_id], **ending}
    reply = reference.client.generate(prompt, return_tail=True, **options)
    assert reply.token_ids == reference.client.generate(prompt, **options).token_ids
    token_ids, logprobs, fixed_at = (
        getattr(reply, name) + getattr(reply.tail, name)
        for name in ("token_ids", "logprobs", "fixed_at")
    )
    assert reply.tail.token_ids
    assert token_ids == whole[: 64 - len(prompt)]

    model = make_engine().model
    for step in set(fixed_at):
        seen = [each if at < step else MASK for each, at in zip(token_ids, fixed_at, strict=True)]
        replayed = logits_of(model, prompt + seen, 32).log_softmax(1)[len(prompt) :]
        for offset in (offset for offset, at in enumerate(fixed_at) if at == step):
            expected = replayed[offset, token_ids[offset]].item()
            assert logprobs[offset] == pytest.approx(expected, abs=1e-3)


def test_the_tail_of_a_stop_string_is_the_same_in_a_stream_and_over_http(agent, api):
    options = {"stop": ", 42", "return_tail": True}
    reply = agent.client.generate(user(SORT), **options)
    assert agent.client.detokenize(reply.token_ids + reply.tail.token_ids) == "7, 15, 42, 93"
    *_, last = agent.client.stream(user(SORT), **options)
    [choice] = api.chat.completions.create(
        model="agent", messages=user(SORT), extra_body=options
    ).choices
    assert last.tail.token_ids == choice.tail["token_ids"] == reply.tail.token_ids
    assert len(reply.tail.logprobs) == len(reply.tail.fixed_at) == len(reply.tail.token_ids)


def test_what_a_group_or_a_tail_cannot_be_is_refused(reference):
    calls = {
        "n must be from 1 to 128, not 0": lambda: reference.client.generate_group([1], n=0),
        "not 129": lambda: reference.client.generate_group([1], n=129),
        "drafts needs a stream": lambda: reference.client.generate_group([1], n=2, drafts=True),
        "return_tail cannot go": lambda: reference.client.infill([[1], Hole(1)], return_tail=True),
    }
    for message, call in calls.items():
        with pytest.raises(DemaskError, match=message):
            call()
