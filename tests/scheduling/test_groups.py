"""Scheduling under data-parallel attention."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demask_shard.decoding.loops import LOOPS
from demask_shard.scheduling.messages import Failure
from tests.scheduling.pretend import pretend_engine
from tests.support.checkpoints import random_prompt
from tests.support.engines import answers, request, run

SHAPES = st.tuples(st.integers(1, 140), st.integers(1, 60), st.sampled_from([0, 0, -1]))


def quick(prompt, max_tokens=32, **fields):
    return request(prompt, max_tokens, rule="fixed", steps=2, **fields)


@pytest.mark.parametrize("loop", ["block_diffusion", "full_attention", "jacobi"])
@settings(max_examples=10)
@given(
    shapes=st.lists(SHAPES, min_size=1, max_size=8),
    groups=st.sampled_from([2, 4]),
    budget=st.sampled_from([1, 50, 1000]),
    max_running=st.integers(1, 3),
)
def test_groups_change_no_answer_and_leak_no_page(loop, shapes, groups, budget, max_running):
    """The pretend model checks at every step that each lane keeps to its group's pages."""
    requests = [
        quick(random_prompt(140)[:length], max_tokens, priority=priority, block_length=8)
        for length, max_tokens, priority in shapes
    ]
    engine = pretend_engine(LOOPS[loop], 8, budget, max_running, groups=groups)
    alone = pretend_engine(LOOPS[loop], prefix_cache=False)
    assert run(engine, requests, stagger=2) == run(alone, requests)
    assert engine.load.free_pages == engine.load.total_pages == 8 * groups


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_n_groups_run_n_times_the_requests_on_as_many_pages_per_rank(groups):
    engine = pretend_engine(pages=8, groups=groups)
    engine.add(*(quick(random_prompt(96, seed)) for seed in range(12)))  # 4 pages each
    engine.step()
    assert [len(each.running) for each in engine.engine.groups.schedulers] == [2] * groups


def test_a_request_joins_the_group_that_has_its_prefix():
    engine = pretend_engine(groups=4)
    prompts = [random_prompt(320, seed) for seed in range(4)]
    answers(engine, [quick(prompt) for prompt in prompts])
    for prompt in reversed(prompts):
        [answer] = answers(engine, [quick([*prompt, 1, 2, 3])])
        assert answer.stats.cached_tokens == 320


def test_the_groups_share_one_queue_limit():
    engine = pretend_engine(max_running=1, max_waiting=1, groups=2)
    results = run(engine, [quick(random_prompt(9, seed)) for seed in range(5)])
    assert [each == Failure.QUEUE_FULL for each in results] == [False, False, False, True, True]


def test_a_waiting_request_moves_to_a_group_that_has_become_free():
    engine = pretend_engine(max_running=1, groups=2)
    endless, long_prompt = quick(random_prompt(10), 1500), quick(random_prompt(200), 24)
    last = quick(random_prompt(10, 1), 8)  # It joins the first one's group, which has fewer pages.
    engine.add(endless, long_prompt, last)
    finished = [update.key for _ in range(10) for update in engine.step() if update.finish]
    assert finished == [long_prompt.key, last.key]
