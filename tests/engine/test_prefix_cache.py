import math

import pytest

from demask_shard.scheduling.messages import Failure
from tests.support.checkpoints import llama_checkpoint, poisoned_checkpoint, random_prompt
from tests.support.engines import answers, make_engine, request, run


@pytest.fixture(scope="module")
def cold():
    return make_engine()


def answer(engine, each):
    """Returns its tokens and its last stats."""
    engine.add(each)
    updates = []
    while not engine.idle:
        updates += engine.step()
    return [token_id for update in updates for token_id in update.token_ids], updates[-1].stats


def test_whole_shared_blocks_are_reused_even_from_a_cancelled_request(cold):
    engine, common = make_engine(prefix_cache=True), random_prompt(40)
    first, second = (
        request([*common, *random_prompt(9, seed)], 40, rule="fixed", steps=8) for seed in (1, 2)
    )
    engine.add(first)
    engine.step()
    engine.cancel(first.key)
    token_ids, stats = answer(engine, second)
    assert ([token_ids], stats.cached_tokens) == (run(cold, [second]), 32)
    assert engine.load.free_pages == engine.load.total_pages


def test_the_second_turn_of_a_long_chat_reads_only_what_is_new(cold):
    engine, prompt = make_engine(prefix_cache=True, step_tokens=256), random_prompt(4000)
    reply, stats = answer(engine, request(prompt, 64))
    assert stats.forwards - stats.steps == 15
    second = request(prompt + reply + random_prompt(20), 12)
    token_ids, stats = answer(engine, second)
    # A last block is never committed.
    assert (stats.cached_tokens, stats.forwards) == (4032, stats.steps)
    assert [token_ids] == run(cold, [second])


@pytest.mark.parametrize("rule", ["threshold", "joint"])
@pytest.mark.slow
def test_each_block_length_has_a_cache_of_its_own(cold, rule):
    engine, prompt = make_engine(prefix_cache=True), random_prompt(250)
    for block_length in (32, 8, 7, 48, 64):
        each = request(prompt, 10, rule=rule, block_length=block_length, max_post_edit_steps=1)
        results = [answer(engine, each) for _ in range(2)]
        unit = math.lcm(block_length, 32)
        assert [stats.cached_tokens for _, stats in results] == [0, 250 // unit * unit]
        assert [token_ids for token_ids, _ in results] == run(cold, [each]) * 2


def test_sharing_and_eviction_under_pressure_change_no_tokens(cold):
    engine, openings = (
        make_engine(prefix_cache=True, kv_tokens=384),
        [random_prompt(96, seed) for seed in range(4)],
    )
    prompts = [
        openings[n * n % 7 % 4][: 40 + 7 * (n % 9)] + random_prompt(n % 5, n) for n in range(24)
    ]
    requests = [request(prompt, 12, block_length=8) for prompt in prompts]
    assert run(engine, requests, stagger=3) == run(cold, requests)
    assert engine.load.free_pages == engine.load.total_pages


def test_a_request_that_computes_nan_leaves_nothing_behind(tmp_path, cold):
    engine, clean = (
        make_engine(poisoned_checkpoint(tmp_path, 505), prefix_cache=True, step_tokens=96),
        random_prompt(64),
    )
    assert run(engine, [request([*clean, 505, *random_prompt(99)])]) == [Failure.NOT_FINITE]
    assert run(engine, [request(clean)]) == run(cold, [request(clean)])


@pytest.mark.parametrize("step_tokens", [96, 1024])
def test_requests_that_arrive_together_read_a_common_prefix_once(cold, step_tokens):
    common = random_prompt(500)
    requests = [
        request(common[:length] + random_prompt(40, length), 8) for length in (500, 500, 300, 70, 0)
    ]
    results = answers(make_engine(prefix_cache=True, step_tokens=step_tokens), requests)
    assert [result.stats.cached_tokens for result in results] == [0, 512, 288, 64, 0]
    assert [result.token_ids for result in results] == run(cold, requests)


def test_a_request_that_waited_for_a_prefix_reads_it_itself_when_the_first_reader_leaves(cold):
    engine = make_engine(prefix_cache=True, step_tokens=128)
    first, second = (request(random_prompt(512), 8) for _ in range(2))
    engine.add(first, second)
    engine.step()
    engine.cancel(first.key)
    updates = []
    while not engine.idle:
        updates += engine.step()
    assert ([updates[-1].token_ids], updates[-1].stats.cached_tokens) == (run(cold, [second]), 128)


def test_a_neighbours_nan_does_not_reach_a_request_that_waited_for_their_common_prefix(
    tmp_path, cold
):
    engine, clean = (
        make_engine(poisoned_checkpoint(tmp_path, 505), prefix_cache=True, step_tokens=96),
        random_prompt(64),
    )
    requests = [request([*clean, 505, *random_prompt(99)]), request(clean)]
    assert run(engine, requests) == [Failure.NOT_FINITE, *run(cold, requests[1:])]


def test_jacobi_shares_too_and_full_attention_does_not(tmp_path):
    for engine, cached in (
        # Jacobi's last prompt token needs a row.
        (make_engine(llama_checkpoint(tmp_path), None, prefix_cache=True), 32),
        (make_engine("llada", prefix_cache=True), 0),
    ):
        (first, _), (second, stats) = (
            answer(engine, request(random_prompt(64), 9)) for _ in range(2)
        )
        assert (second, stats.cached_tokens) == (first, cached)
