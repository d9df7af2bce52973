"""The scheduler and the page pool, without a model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.predictions import read_predictions
from demask_shard.engine.job import Job
from demask_shard.engine.pages import PagePool, pages_for
from demask_shard.engine.scheduler import Scheduler
from tests.support.checkpoints import MASK
from tests.support.engines import request

UNSURE = np.tile(np.float32([0, 7, -1, 0, 7, -1, -1]), (256, 1))


def job(prompt_length, max_tokens, block_length, steps=3):
    each = request([1] * prompt_length, max_tokens, block_length=block_length, rule="fixed", steps=steps)
    return Job(each, BlockDiffusion(each.prompt, max_tokens, each.settings, MASK))


def take_step(scheduler):
    step = scheduler.next_step()
    for each, segment in step:
        each.advance(segment, *read_predictions([UNSURE], [segment.rows]))
        if each.finish:
            scheduler.remove(each.request.key)
    return step


@given(
    shapes=st.lists(st.tuples(st.integers(1, 200), st.integers(1, 60), st.integers(1, 40)), min_size=1, max_size=12),
    budget=st.integers(1, 200),
    max_running=st.integers(1, 6),
)
def test_every_request_finishes_within_the_limits_and_returns_its_pages(shapes, budget, max_running):
    scheduler = Scheduler(PagePool(12), max_running, len(shapes), budget)
    jobs = [job(*shape) for shape in shapes]
    assert all(map(scheduler.add, jobs))
    while scheduler.running:
        held = [page for each in scheduler.running.values() for page in each.pages]
        assert len(set(held)) == len(held) == 12 - scheduler.pool.free
        assert len(scheduler.running) <= max_running
        step = take_step(scheduler)
        assert len(step) == 1 or 0 < sum(len(segment.token_ids) for _, segment in step) <= budget
        for each, segment in step:
            assert segment.start % each.loop.attention_block == len(segment.token_ids) % each.loop.attention_block == 0
            assert pages_for(segment.start + len(segment.token_ids)) <= len(each.pages)
    assert all(each.loop.finished and MASK not in each.loop.canvas for each in jobs)
    assert scheduler.pool.free == 12


def test_streams_take_turns_when_they_exceed_the_budget():
    scheduler = Scheduler(PagePool(100), 10, 0, token_budget=64)
    jobs = [job(1, 31, 32, steps=31) for _ in range(4)]
    for each in jobs:
        scheduler.add(each)
    assert [[each for each, _ in take_step(scheduler)] for _ in range(4)] == [jobs[:2], jobs[2:]] * 2


def test_a_prompt_is_read_even_while_streams_could_fill_every_step():
    scheduler = Scheduler(PagePool(100), 10, 0, token_budget=128)
    jobs = [*(job(1, 31, 32, steps=31) for _ in range(8)), job(320, 1, 32)]
    for each in jobs:
        scheduler.add(each)
    assert all(jobs[-1] in dict(take_step(scheduler)) for _ in range(5))


@pytest.mark.parametrize(("stream_block", "prompt_block"), [(128, 32), (32, 128), (256, 256)])
def test_a_prompt_and_a_stream_that_cannot_share_a_step_take_turns(stream_block, prompt_block):
    scheduler = Scheduler(PagePool(200), 10, 0, token_budget=128)
    stream, prompt = job(1, 31, stream_block, steps=31), job(2048, 1, prompt_block)
    scheduler.add(stream)
    scheduler.add(prompt)
    assert [[each for each, _ in take_step(scheduler)] for _ in range(6)] == [[stream], [prompt]] * 3
