"""How the tokens of a step are shared."""

import pytest

from demask_shard.scheduling.budget import ATTENTION_SCALE, CHUNK_WORK
from tests.scheduling.pretend import pretend_engine, tokens_in_step
from tests.support.checkpoints import random_prompt
from tests.support.engines import request


def stream(block_length=32, max_tokens=31, **fields):
    """It has no prefill, and unmasks one token per step."""
    return request(
        [1], max_tokens, rule="fixed", steps=block_length, block_length=block_length, **fields
    )


def prompt(length, seed=0, **fields):
    return request(random_prompt(length, seed), 1, **fields)


def steps_of(requests, count, **limits):
    engine = pretend_engine(**limits)
    engine.add(*requests)
    return [tokens_in_step(engine, requests) for _ in range(count)]


def test_streams_take_turns_when_they_exceed_the_budget():
    assert (
        steps_of([stream() for _ in range(4)], 4, budget=64) == [[32, 32, 0, 0], [0, 0, 32, 32]] * 2
    )


def test_more_urgent_streams_go_first():
    assert steps_of([stream(), stream(priority=-1)], 3, budget=32) == [[0, 32]] * 3


def test_a_prompt_is_read_even_while_streams_could_fill_every_step():
    steps = steps_of([*(stream() for _ in range(8)), prompt(320)], 5, budget=128)
    assert all(tokens[-1] for tokens in steps)


@pytest.mark.parametrize(("stream_block", "prompt_block"), [(128, 32), (32, 128), (256, 256)])
def test_a_prompt_and_a_stream_that_cannot_share_a_step_take_turns(stream_block, prompt_block):
    steps = steps_of([stream(stream_block), prompt(2048, block_length=prompt_block)], 6, budget=128)
    assert [list(map(bool, tokens)) for tokens in steps] == [[True, False], [False, True]] * 3


@pytest.mark.parametrize("budget", [1024, 8192])
@pytest.mark.slow
def test_a_small_request_takes_part_in_most_steps_beside_ten_huge_blocks_which_also_advance(budget):
    huge = [stream(1024, max_tokens=1) for _ in range(10)]
    steps = steps_of([*huge, stream(max_tokens=200)], 50, budget=budget)
    *of_huge, of_small = (sum(map(bool, tokens)) for tokens in zip(*steps, strict=True))
    assert of_small >= 35
    assert min(of_huge) >= 1
    assert max(of_huge) - min(of_huge) <= 1


def test_a_lone_long_prompt_keeps_the_full_budget():
    assert steps_of([prompt(30_000)], 4) == [[8192], [8192], [8192], [5440]]


def test_a_burst_of_short_prompts_keeps_the_full_budget_beside_a_stream():
    steps = steps_of([stream(), *(prompt(2048, seed) for seed in range(16))], 4)
    assert [sum(tokens) for tokens in steps] == [8192] * 4


def test_a_long_prompts_chunks_shrink_and_leave_steps_free_while_a_stream_decodes():
    of_stream, of_prompt = zip(
        *steps_of([stream(max_tokens=400), prompt(30_000)], 100), strict=True
    )
    assert all(of_stream)
    assert sum(of_prompt) > 30_000
    read = 0
    for step, tokens in enumerate(of_prompt):
        if tokens and read + tokens < 30_000:
            assert CHUNK_WORK * 0.9 < tokens * (1 + read / ATTENTION_SCALE) <= CHUNK_WORK
            assert of_prompt[step + 1 : step + 4] == (0, 0, 0)
        read += tokens


def test_a_long_prompt_does_not_make_way_for_less_urgent_streams():
    assert steps_of([stream(priority=1), prompt(30_000)], 2) == [[32, 8160]] * 2


def test_no_more_is_reserved_for_prompts_than_they_want():
    assert steps_of([*(stream() for _ in range(28)), prompt(40)], 1, budget=1024) == [
        [32] * 28 + [64]
    ]


def test_a_prompt_that_needs_a_step_to_itself_takes_none_from_more_urgent_streams():
    requests = [stream(priority=-1), stream(priority=-1), prompt(4096, block_length=1024)]
    assert steps_of(requests, 4, budget=1024) == [[32, 32, 0]] * 4


def test_a_short_prompt_does_not_wait_for_the_end_of_a_long_one():
    assert steps_of([prompt(30_000), prompt(40)], 1) == [[8128, 64]]


def test_tiny_blocks_do_not_keep_a_block_that_fills_the_budget_waiting_for_long():
    steps = steps_of([stream(1024), stream(4, max_tokens=400)], 100, budget=1024)
    assert sum(bool(large) for large, _ in steps) >= 3
