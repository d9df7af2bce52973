"""Answers, through a real router and shard."""

import asyncio

import grpc
import pytest

from demask import AsyncClient
from demask_shard.decoding.rules import RULES
from demo.evaluate import score
from demo.tasks import held_out
from tests.support.checkpoints import (
    MASK,
    original_of,
    poisoned_checkpoint,
    random_prompt,
    reference_flags,
)
from tests.support.servers import Stack, user
from tests.support.traces import FAMILIES, assert_traces_hold, load_traces, options_of

SUM = user("What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?")


@pytest.mark.parametrize("checkpoint", [*FAMILIES, "llada2_merged", "llada_moe_fused"])
def test_traces_come_back_token_for_token(checkpoint):
    with Stack(**reference_flags(checkpoint)) as stack:
        assert_traces_hold(stack, load_traces(original_of(checkpoint)))


@pytest.mark.slow
def test_the_demo_model_is_accurate_and_parallel(demo):
    accuracy, tokens_per_step = asyncio.run(score(demo.address))
    assert accuracy >= 0.95
    assert tokens_per_step >= 3


def test_a_stream_adds_up_to_the_reply_and_ends_once(demo):
    reply = demo.client.generate(SUM)
    events = list(demo.client.stream(SUM))
    assert reply.text.endswith("The answer is 39.")
    assert len(events) > 3
    assert "".join(event.text for event in events) == reply.text
    assert [token_id for event in events for token_id in event.token_ids] == reply.token_ids
    assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + ["stop"]
    assert (
        events[-1].usage.completion_tokens == reply.usage.completion_tokens == len(reply.token_ids)
    )
    assert reply.usage.prompt_tokens == len(demo.client.tokenize(SUM))
    assert not any(event.draft for event in events)


def test_chat_raw_text_and_ids_are_one_prompt(demo):
    [example] = held_out(1)
    token_ids = demo.client.tokenize(user(example.prompt))
    raw = demo.client.detokenize(token_ids, keep_control_tokens=True)
    assert {
        demo.client.generate(prompt).text for prompt in (user(example.prompt), raw, token_ids)
    } == {example.answer}


def test_the_async_client_matches(demo):
    async def use():
        async with AsyncClient(demo.address) as client:
            token_ids = await client.tokenize("héllo")
            streamed = "".join([event.text async for event in client.stream(SUM)])
            return await client.detokenize(token_ids), streamed, (await client.model_info()).name

    assert asyncio.run(use()) == ("héllo", demo.client.generate(SUM).text, "demask-demo")


def test_drafts_show_the_block_filling_in(reference):
    options = {
        "max_tokens": 20,
        "rule": "fixed",
        "steps": 16,
        "block_length": 16,
        "ignore_eos": True,
    }
    events = list(reference.client.stream(random_prompt(10), drafts=True, **options))
    answer = [token_id for event in events for token_id in event.token_ids]
    drafts = [event.draft for event in events if event.draft]
    assert answer == reference.client.generate(random_prompt(10), **options).token_ids
    assert {(draft.offset, len(draft.token_ids)) for draft in drafts} <= {(0, 6), (6, 14)}
    assert any(any(draft.masked) and not all(draft.masked) for draft in drafts)
    for draft in drafts:
        for token_id, masked, final in zip(
            draft.token_ids, draft.masked, answer[draft.offset :], strict=False
        ):
            assert token_id == (MASK if masked else final)


@pytest.mark.parametrize("max_tokens", [1, 7, 64])
def test_max_tokens_holds_and_usage_counts_what_was_returned(demo, max_tokens):
    reply = demo.client.generate(SUM, max_tokens=max_tokens)
    assert reply.token_ids == demo.client.generate(SUM).token_ids[:max_tokens]
    assert (reply.usage.completion_tokens, reply.finish_reason) == (max_tokens, "length")


def test_nothing_follows_a_stop_id_unless_it_is_ignored(demo):
    reply, kept = (demo.client.generate(SUM, include_stop=include) for include in (False, True))
    unstopped = demo.client.generate(SUM, ignore_eos=True, max_tokens=150)
    assert not {0, 2} & set(reply.token_ids)
    assert (kept.token_ids, kept.text) == ([*reply.token_ids, 2], reply.text)
    assert [len(each.token_ids) for each in (reply, kept)] == [
        each.usage.completion_tokens for each in (reply, kept)
    ]
    assert (len(unstopped.token_ids), unstopped.token_ids[: len(kept.token_ids)]) == (
        150,
        kept.token_ids,
    )


def test_a_callers_stop_id_adds_to_the_models(demo):
    [newline] = demo.client.tokenize("\n")
    assert demo.client.generate(SUM, stop_token_ids=[newline]).text == "Step 1: 17 + 8 = 25"
    assert demo.client.generate(SUM, stop_token_ids=[760]).finish_reason == "stop"


def test_the_masks_spelling_at_the_end_of_a_prompt_is_text(demo):
    token_ids = demo.client.tokenize("Sort 3, 1, <|mask|>")
    assert 1 not in token_ids
    replies = [
        demo.client.generate(prompt, max_tokens=16) for prompt in ("Sort 3, 1, <|mask|>", token_ids)
    ]
    assert replies[0].token_ids == replies[1].token_ids
    assert replies[0].usage.prompt_tokens == len(token_ids)


def test_an_unseeded_answer_reports_a_seed_that_repeats_it(reference):
    def sample(**seed):
        return reference.client.generate(random_prompt(9), max_tokens=23, temperature=2, **seed)

    first, second = sample(), sample()
    assert first.token_ids != second.token_ids
    assert sample(seed=first.seed).token_ids == first.token_ids
    assert sample(seed=0).seed == 0


def test_zero_is_a_value(reference):
    assert (
        reference.client.generate(
            random_prompt(32), max_tokens=64, threshold=0, ignore_eos=True
        ).stats.steps
        == 2
    )


def test_an_operators_defaults_apply_until_a_request_overrides_them():
    with Stack(**reference_flags("llada2", rule="fixed", steps=2, default_max_tokens=64)) as stack:
        reply = stack.client.generate(random_prompt(32), ignore_eos=True)
        assert (len(reply.token_ids), reply.stats.steps) == (64, 4)
        assert stack.client.generate(random_prompt(32), ignore_eos=True, steps=3).stats.steps == 6


def test_nan_is_an_internal_error_for_that_request_alone(tmp_path):
    case = load_traces("llada2")[0]
    with Stack(**reference_flags(poisoned_checkpoint(tmp_path, 505))) as stack:
        failed, neighbour = stack.generate_all([([505], {}), (case["prompt"], options_of(case))])
    assert failed.code == grpc.StatusCode.INTERNAL
    assert neighbour.token_ids == case["expected"]


def test_a_stop_that_spells_a_control_token_stops_at_it(demo):
    reply = demo.client.generate(SUM, stop="<|role_end|>", ignore_eos=True, timeout=float("inf"))
    assert (reply.token_ids, reply.finish_reason) == (demo.client.generate(SUM).token_ids, "stop")


def test_a_draft_follows_the_commits_without_a_gap_while_a_possible_stop_is_held_back(demo):
    committed, answer = [], demo.client.generate(SUM)
    for event in demo.client.stream(SUM, stop=answer.text[:60] + "!", drafts=True):
        committed += event.token_ids
        if event.draft:
            assert event.draft.offset == len(committed)
            assert event.draft.token_ids[0] in (1, *answer.token_ids[len(committed) :][:1], 2)
    assert committed == answer.token_ids


@pytest.mark.parametrize("rule", RULES)
def test_logprobs_go_to_those_who_ask_and_belong_to_their_tokens(reference, rule):
    options = {"rule": rule, "block_length": 4, "max_tokens": 7, "ignore_eos": True}
    requests = [(random_prompt(5 + n), options | {"logprobs": n != 1}) for n in range(3)]
    alone = [reference.client.generate(prompt, **own) for prompt, own in requests]
    for reply, expected in zip(reference.generate_all(requests), alone, strict=True):
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-2)
        assert reply.fixed_at == expected.fixed_at
    assert (
        [len(reply.logprobs) for reply in alone]
        == [len(reply.fixed_at) for reply in alone]
        == [7, 0, 7]
    )


def test_logprobs_are_cut_with_their_tokens(demo):
    events = list(demo.client.stream(SUM, stop="Step 4", logprobs=True))
    assert all(
        len(event.logprobs) == len(event.fixed_at) == len(event.token_ids) for event in events
    )
    assert all(-1 < logprob <= 0 for event in events for logprob in event.logprobs)
