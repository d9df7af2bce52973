"""The pages of sliding layers."""

from hypothesis import given, settings
from hypothesis import strategies as st

from demask_shard.decoding.loops.canvas import Canvas
from demask_shard.scheduling.window import window_pages_per_request
from demask_shard.step.pages import pages_for
from tests.scheduling.pretend import pretend_engine
from tests.support.checkpoints import random_prompt
from tests.support.engines import answers, request, run


def engine_with(window, block_length=16, budget=64, max_running=1, **options):
    """Its pool of window pages is as small as start-up would make it."""
    pages = max_running * window_pages_per_request(window, block_length)
    pages += pages_for(max(budget, 2 * block_length))
    return pretend_engine(
        Canvas, budget=budget, max_running=max_running, window=window, window_pages=pages, **options
    )


def short_request(prompt, max_tokens=16, block_length=16, **fields):
    return request(prompt, max_tokens, block_length=block_length, max_denoising_steps=2, **fields)


@settings(max_examples=40)
@given(
    window=st.sampled_from([1, 24, 33, 100]),
    block_length=st.sampled_from([5, 32, 48]),
    budget=st.sampled_from([7, 64, 300]),
    max_running=st.integers(1, 3),
    shapes=st.lists(
        st.tuples(st.integers(1, 260), st.integers(1, 70), st.sampled_from([0, 0, -1])),
        min_size=1,
        max_size=5,
    ),
)
def test_the_pool_suffices_and_no_position_sees_a_page_that_was_given_back(
    window, block_length, budget, max_running, shapes
):
    requests = [
        short_request(random_prompt(260)[:length], max_tokens, block_length, priority=priority)
        for length, max_tokens, priority in shapes
    ]
    engine = engine_with(window, block_length, budget, max_running, pages=14)
    # The pretend model checks at every step that both pools hold the same tokens.
    together = run(engine, requests, stagger=3)
    assert together == run(pretend_engine(Canvas, prefix_cache=False), requests)
    pool = engine.engine.groups.schedulers[0].window_pool
    assert pool.free == pool.total


def test_a_prefix_is_reused_only_as_far_as_its_last_window_has_survived():
    engine, prompt = engine_with(window=40), random_prompt(1000)
    answers(engine, [short_request(prompt)])
    assert engine.engine.groups.schedulers[0].window_pool.total < pages_for(len(prompt)) / 4
    [longer] = answers(engine, [short_request([*prompt, 1, 2, 3])])
    [opening] = answers(engine, [short_request(prompt[:500])])
    assert (longer.stats.cached_tokens, opening.stats.cached_tokens) == (992, 0)
