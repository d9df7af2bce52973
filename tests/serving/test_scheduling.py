"""How a real shard shares its steps, pages and places among callers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.support.checkpoints import random_prompt, reference_flags
from tests.support.servers import Stack, user, wait_until

ONE_TOKEN_A_STEP = {"ignore_eos": True, "rule": "fixed", "steps": 32}


def arriving_together(stack, requests):
    """The engine is frozen until the shard has every (prompt, options) pair.

    Returns the replies.
    """
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = []
        with stack.shard.engine_frozen():
            for prompt, options in requests:
                work = stack.shard.load().work
                replies.append(threads.submit(stack.client.generate, prompt, **options))
                wait_until(lambda: stack.shard.load().work > work)  # noqa: B023
        return [reply.result() for reply in replies]


def steps_for(stack, requests):
    """Returns their replies, and how many steps the shard took for them all."""
    stack.shard.wait_idle()
    before = stack.shard.load().forwards
    replies = arriving_together(stack, requests)
    stack.shard.wait_idle()
    return replies, stack.shard.load().forwards - before


@pytest.fixture(scope="module")
def tiny():
    with Stack(**reference_flags("llada2", max_running=8, kv_tokens=8192)) as stack:
        yield stack


def test_requests_without_max_tokens_share_steps_as_well_as_those_with_a_tight_limit():
    prompts = [user(f"Sort {number + 40}, 7, 93, {number}") for number in range(32)]
    with Stack(kv_tokens=4096, step_tokens=4096, prefix_cache=False) as stack:
        tight, tight_steps = steps_for(stack, [(prompt, {"max_tokens": 24}) for prompt in prompts])
        unlimited, unlimited_steps = steps_for(stack, [(prompt, {}) for prompt in prompts])
    assert {reply.finish_reason for reply in tight} == {"stop"}
    assert [reply.text for reply in unlimited] == [reply.text for reply in tight]
    assert unlimited_steps == tight_steps < 2 * max(reply.stats.steps for reply in tight)


def test_equal_prompts_that_arrive_together_are_read_once(tiny):
    prompt = random_prompt(512)
    requests = [(prompt, {"max_tokens": 8, "temperature": 1.0, "seed": seed}) for seed in range(8)]
    replies = arriving_together(tiny, requests)
    assert [reply.usage.cached_tokens for reply in replies] == [0] + [512] * 7
    apart = [
        tiny.client.generate(prompt, cache_salt=str(options), **options) for _, options in requests
    ]
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in apart]


def test_prefixes_are_shared_only_under_one_salt(tiny):
    prompt, salts = random_prompt(100), ["a", "b", "", "a", "", "b"]
    replies = arriving_together(
        tiny, [(prompt, {"max_tokens": 4, "cache_salt": salt}) for salt in salts]
    )
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0, 96, 96, 96]
    assert tiny.client.generate(prompt, max_tokens=4, cache_salt="c").usage.cached_tokens == 0


@pytest.mark.parametrize(
    "limits",
    [{"max_running": 4}, {"max_running": 4, "max_waiting": 0}],
    ids=["places", "places and queue"],
)
def test_an_urgent_chat_is_answered_on_a_full_shard_and_the_batch_loses_nothing(limits):
    """The batch's answers are far too long to end during the test.

    So the chat cannot simply wait its turn.
    """
    prompts = [random_prompt(64, seed) for seed in range(4)]
    with Stack(**reference_flags("llada2", **limits)) as stack, ExitStack() as streams:
        batch = [
            streams.enter_context(
                closing(
                    stack.client.stream(prompt, max_tokens=6000, drafts=True, **ONE_TOKEN_A_STEP)
                )
            )
            for prompt in prompts
        ]
        first_events = [next(stream) for stream in batch]
        chat = stack.client.generate(random_prompt(200), max_tokens=8, priority=-1, ignore_eos=True)
        assert len(chat.token_ids) == 8

        assert stack.shard.load().forwards < 6000

        # The newest of the batch made room. It is read well past the step at which that happened.
        token_ids = list(first_events[-1].token_ids)
        length = stack.shard.load().forwards + 64
        while len(token_ids) < length:
            token_ids += next(batch[-1]).token_ids
        streams.close()
        stack.shard.wait_idle()
        assert (
            token_ids
            == stack.client.generate(
                prompts[-1], max_tokens=len(token_ids), **ONE_TOKEN_A_STEP
            ).token_ids
        )


def test_answers_that_outgrow_the_cache_together_take_turns_and_lose_nothing():
    options = {"max_tokens": 160, "logprobs": True, "ignore_eos": True, "rule": "fixed", "steps": 4}
    requests = [
        (random_prompt(40, seed), options | {"temperature": 1.0, "seed": seed}) for seed in range(5)
    ]
    with Stack(**reference_flags("llada2", kv_tokens=384)) as stack:
        undisturbed = [stack.client.generate(prompt, **options) for prompt, options in requests]
        replies = arriving_together(stack, requests)
        stack.shard.wait_idle()
    assert [bool(reply.stats.preemptions) for reply in replies] == [False, True, True, True, True]
    for reply, expected in zip(replies, undisturbed, strict=True):
        assert (reply.token_ids, reply.fixed_at) == (expected.token_ids, expected.fixed_at)
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_a_preempted_request_leaves_the_queue_to_others():
    endless = {"max_tokens": 6000, "drafts": True, **ONE_TOKEN_A_STEP}
    flags = reference_flags("llada2", max_running=1, max_waiting=1)
    with Stack(**flags) as stack, ThreadPoolExecutor(1) as threads, ExitStack() as streams:
        for priority in (0, -1):
            events = stack.client.stream([1], priority=priority, **endless)
            next(streams.enter_context(closing(events)))
        queued = threads.submit(stack.client.generate, [2], max_tokens=4, ignore_eos=True)
        wait_until(lambda: queued.done() or stack.shard.load().waiting == 2)
        streams.close()
        assert len(queued.result().token_ids) == 4
