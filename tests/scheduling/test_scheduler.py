"""Admission, pages and preemption."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demask_shard.decoding.loops import LOOPS
from demask_shard.scheduling.messages import Failure
from tests.scheduling.pretend import pretend_engine, tokens_in_step
from tests.support.checkpoints import random_prompt
from tests.support.engines import answers, join_updates, request, run

PAGES = 10
ARRIVALS = st.fixed_dictionaries(
    {
        "step": st.integers(0, 30),
        "cancel_after": st.none() | st.none() | st.integers(0, 30),
        "opening": st.integers(0, 1),
        "prompt_length": st.integers(1, 140),
        "max_tokens": st.integers(1, 130),
        "block_length": st.sampled_from([4, 7, 32, 48]),
        "rule": st.sampled_from(["fixed", "hierarchy", "credit"]),
        "priority": st.sampled_from([0, 0, 0, -1, 3]),
        "cache_salt": st.sampled_from(["", "", "other"]),
    }
)


def request_of(step, cancel_after, opening, prompt_length, **fields):
    prompt = random_prompt(140, opening)[:prompt_length]
    return request(prompt, logprobs=True, steps=2, threshold=0.4, low_threshold=0.3, **fields)


def assert_sound(scheduler, max_running):
    held = {page for job in scheduler.running for page in job.loop.table.pages}
    assert len(held) == PAGES - scheduler.pool.free
    assert not any(job.pages for job in scheduler.waiting)
    assert len(scheduler.running) <= max_running
    for job in scheduler.waiting:  # No request has passed an earlier one of its priority.
        assert not [
            other
            for other in scheduler.running
            if other.request.priority == job.request.priority and other.arrival > job.arrival
        ]


@pytest.mark.parametrize("loop", LOOPS.values())
@pytest.mark.parametrize(
    "examples",
    [pytest.param(12, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.long)],
)
def test_under_random_traffic_every_answer_is_that_of_a_lone_request_and_no_page_leaks(
    loop, examples
):
    @settings(max_examples=examples)
    @given(
        arrivals=st.lists(ARRIVALS, min_size=1, max_size=10),
        budget=st.sampled_from([1, 40, 100, 1000]),
        max_running=st.integers(1, 6),
        prefix_cache=st.booleans(),
    )
    def check(**traffic):
        assert_traffic_changes_nothing(loop, **traffic)

    check()


def assert_traffic_changes_nothing(loop, arrivals, budget, max_running, prefix_cache):
    engine = pretend_engine(loop, PAGES, budget, max_running, prefix_cache=prefix_cache)
    requests = [request_of(**arrival) for arrival in arrivals]
    updates = []
    for step in range(10_000):
        for arrival, each in zip(arrivals, requests, strict=True):
            if arrival["step"] == step:
                engine.add(each)
            if arrival["cancel_after"] == step - arrival["step"]:
                engine.cancel(each.key)
        if engine.idle and step > 60:
            break
        engine.engine.step(engine.front)
        updates += engine.front.take_updates()
        assert_sound(engine.engine.groups.schedulers[0], max_running)
        if ended := engine.engine._unreported:
            [schedule] = ended.schedules
            is_alone = len(schedule.decoding) + len(schedule.chunks) == 1
            assert is_alone or sum(each.length for each in engine.engine.runner.segments) <= budget
    assert engine.idle
    assert engine.load.free_pages == PAGES

    together = join_updates(updates)
    for arrival, each in zip(arrivals, requests, strict=True):
        [alone], answer = (
            answers(pretend_engine(loop, PAGES, prefix_cache=False), [each]),
            together[each.key],
        )
        length = each.max_tokens if arrival["cancel_after"] is None else len(answer.token_ids)
        assert answer.token_ids == alone.token_ids[:length]
        assert answer.logprobs == alone.logprobs[:length]
        assert answer.fixed_at == alone.fixed_at[:length]
        assert answer.stats.cached_tokens <= len(each.prompt)
        assert loop.exact_cache or not answer.stats.preemptions


@settings(max_examples=20)
@given(
    lengths=st.tuples(st.integers(1, 120), st.integers(1, 120)),
    block_length=st.sampled_from([8, 64]),
    budget=st.sampled_from([16, 64, 1000]),
)
def test_a_flood_of_small_requests_starves_no_large_one_of_equal_priority(
    lengths, block_length, budget
):
    engine = pretend_engine(pages=PAGES, budget=budget, max_running=6, max_waiting=10_000)
    large = request(
        random_prompt(lengths[0]), lengths[1], rule="fixed", steps=2, block_length=block_length
    )
    for step in range(2000):
        engine.add(request(random_prompt(5, step), 4, rule="fixed", steps=2, block_length=4))
        if step == 20:
            engine.add(large)
        if any(update.key == large.key and update.finish for update in engine.step()):
            return
    pytest.fail("the large request never finished")


def stream(length=32, max_tokens=128, seed=0, steps=2, **fields):
    return request(random_prompt(length, seed), max_tokens, rule="fixed", steps=steps, **fields)


def test_the_least_urgent_gives_its_pages_back_and_the_newest_among_equals():
    engine = pretend_engine(pages=9)
    requests = [
        stream(seed=seed, max_tokens=64, priority=priority)
        for seed, priority in enumerate([1, 1, 0, 0])
    ]
    assert [answer.stats.preemptions for answer in answers(engine, requests)] == [0, 1, 0, 0]


@pytest.mark.parametrize("limits", [{"max_running": 2}, {"pages": 5}], ids=["a place", "pages"])
def test_an_urgent_request_takes_from_the_newest_less_urgent_one_at_once(limits):
    engine = pretend_engine(**limits)
    requests = [stream(seed=0), stream(seed=1), stream(seed=2), stream(seed=3, priority=-1)]
    engine.add(*requests[:3])
    assert tokens_in_step(engine, requests) == [64, 64, 0, 0]
    engine.add(requests[3])
    assert tokens_in_step(engine, requests) == [32, 0, 0, 64]


def test_no_request_is_preempted_in_vain():
    engine = pretend_engine(pages=8)
    requests = [stream(96, seed=0), stream(seed=1, priority=5), stream(160, 32, seed=2)]
    engine.add(*requests[:2])
    engine.step()
    # This request needs six pages, and the less urgent request's would make only four.
    engine.add(requests[2])
    assert tokens_in_step(engine, requests) == [32, 32, 0]


def test_a_preempted_request_needs_no_room_in_the_queue():
    engine = pretend_engine(max_running=1, max_waiting=0)
    results = run(engine, [stream(seed=0), stream(seed=1, priority=-1), stream(seed=2)], stagger=1)
    assert [len(results[0]), len(results[1]), results[2]] == [128, 128, Failure.QUEUE_FULL]


def test_a_full_attention_request_takes_all_its_pages_at_once_and_keeps_them():
    engine = pretend_engine(LOOPS["full_attention"], pages=6)
    requests = [stream(seed=0), stream(seed=1, priority=-1)]
    engine.add(requests[0])
    engine.step()
    assert engine.load.free_pages == 1
    engine.add(requests[1])
    assert tokens_in_step(engine, requests)[1] == 0


def test_a_preempted_request_finds_its_own_pages_again_and_does_not_count_them_as_reused():
    engine = pretend_engine(max_running=1)
    first, urgent = stream(320), stream(seed=1, max_tokens=32, priority=-1)
    engine.add(first)
    engine.step()
    engine.add(urgent)
    assert [tokens_in_step(engine, [first, urgent]) for _ in range(3)] == [
        [0, 64],
        [0, 32],
        [32, 0],
    ]
    assert engine.engine.groups.jobs[first.key].progress.stats.cached_tokens == 0


def test_no_request_is_preempted_for_pages_that_a_more_urgent_one_also_holds():
    engine = pretend_engine(pages=16)
    requests = [stream(160, 32, steps=32, priority=priority) for priority in (0, 5, 5, 5)]
    engine.add(*requests)
    for _ in range(3):
        engine.step()
    engine.add(stream(352, 32, seed=1))  # It needs 12 pages: 7 are free, and 3 more could be.
    assert tokens_in_step(engine, requests) == [32] * 4


def test_a_burst_with_one_prefix_preempts_no_one_for_pages_that_it_will_share():
    engine = pretend_engine(pages=170)
    batch = [stream(224, 32, steps=32, seed=seed, priority=5) for seed in range(16)]
    engine.add(*batch)
    engine.step()
    results = answers(engine, [stream(512, 32, seed=99) for _ in range(8)])
    assert [answer.stats.cached_tokens for answer in results] == [0] + [512] * 7
    assert engine.load.forwards == 32  # The batch has taken part in every step.


def test_no_phase_of_a_request_takes_negative_time():
    [answer] = answers(pretend_engine(), [stream()])
    assert min(answer.stats.queue_seconds, answer.stats.prefill_seconds) >= 0
