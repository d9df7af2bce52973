import random

import pytest

from demask_common.errors import StartupError
from demask_shard.scheduling.messages import Failure
from tests.support.checkpoints import MASK, poisoned_checkpoint, random_prompt
from tests.support.engines import make_engine, request, run


@pytest.fixture(scope="module")
def engine():
    return make_engine()


def test_company_changes_no_tokens(engine):
    requests = [request(random_prompt(length), 40) for length in (1, 5, 31, 32, 33, 64, 65, 200)]
    alone = [run(engine, [each])[0] for each in requests]
    assert run(engine, requests, stagger=2) == alone


@pytest.mark.parametrize("step_tokens", [1, 50, 64])
def test_the_token_budget_changes_no_tokens(engine, step_tokens):
    requests = [
        request(random_prompt(150, block), 30, block_length=block) for block in (1, 7, 32, 48)
    ]
    assert run(make_engine(step_tokens=step_tokens), requests) == run(engine, requests)


def test_seeds_differ_and_each_repeats_inside_a_batch(engine):
    requests = [request(random_prompt(20), temperature=1.0, seed=seed) for seed in range(1, 9)]
    together = run(engine, requests, stagger=1)
    assert len(set(map(tuple, together))) == 8
    assert run(engine, requests[:1]) == together[:1]


def test_a_request_resumed_from_its_committed_blocks_goes_on_unchanged(engine):
    prompt, settings = random_prompt(20), {"temperature": 1.0, "seed": 3, "block_length": 8}
    [whole] = run(engine, [request(prompt, 40, **settings)])
    assert run(engine, [request(prompt + whole[:12], 28, **settings)]) == [whole[12:]]


def test_a_long_prompt_is_read_in_chunks_while_a_stream_advances_in_every_step():
    engine = make_engine(step_tokens=1024)
    stream = request(random_prompt(32), 64, drafts=True, rule="fixed", steps=32)
    long = request(random_prompt(4096), 1, drafts=True)
    engine.add(stream)
    engine.add(long)
    steps = [{update.key: update for update in engine.step()} for _ in range(5)]
    assert [step[stream.key].draft_ids.count(MASK) for step in steps] == [31, 30, 29, 28, 27]
    assert [long.key in step for step in steps] == [False, False, False, False, True]


def test_a_small_request_takes_part_in_most_steps_beside_ten_huge_blocks():
    engine = make_engine(kv_tokens=16384)
    huge = {"block_length": 1024, "rule": "fixed", "steps": 1024}
    small = request([1], 31, rule="fixed", steps=32)
    engine.add(*(request([seed], 1, **huge) for seed in range(10)))
    engine.step()
    engine.add(small)
    while not any(update.key == small.key for update in engine.step()):
        assert engine.load.forwards < 1.5 * 31


def test_a_fast_request_never_waits_for_a_slow_ones_block(engine):
    slow, fast = (request(random_prompt(32), 128, rule="fixed", steps=steps) for steps in (32, 2))
    engine.add(slow)
    engine.add(fast)
    commits = [update.key for _ in range(32) for update in engine.step()]
    engine.cancel(slow.key)
    assert commits == [fast.key] * 4 + [slow.key]


def test_neither_a_short_prefill_nor_a_commit_costs_a_forward(engine):
    before = engine.load.forwards
    run(engine, [request(random_prompt(64), 96, rule="fixed", steps=4)])
    assert engine.load.forwards - before == 3 * 4


def test_every_page_is_free_after_cancellations_at_every_stage():
    engine, chance = make_engine(step_tokens=64, max_running=3), random.Random(0)
    stages = set()
    for _ in range(40):
        requests = [
            request(
                random_prompt(chance.choice([8, 160])), 32, rule="fixed", steps=2, block_length=8
            )
            for _ in range(5)
        ]
        for each in requests:
            engine.add(each)
        chance.shuffle(requests)
        for each in requests:
            committed = {update.key for update in engine.step()}
            job = engine.engine.groups.jobs.get(each.key)
            if job and not job.is_running:
                stages.add("queued")
            elif job:
                stages.add(
                    "prefilling"
                    if job.prefilling
                    else "at commit"
                    if each.key in committed
                    else "mid-block"
                )
            engine.cancel(each.key)
    engine.step()
    assert stages == {"queued", "prefilling", "mid-block", "at commit"}
    assert engine.idle
    assert engine.load.free_pages == engine.load.total_pages


def test_a_request_that_takes_the_pages_of_one_cancelled_during_a_step_is_unharmed(
    engine, monkeypatch
):
    small = make_engine(kv_tokens=128, prefix_cache=True)
    leaving, staying, joining = (request(random_prompt(40, seed), 24) for seed in range(3))
    small.add(leaving, staying)
    collect = small.engine.runner.collect

    def collect_after_messages(meanwhile):
        monkeypatch.undo()
        small.cancel(leaving.key)
        small.add(joining)
        meanwhile()  # as a GPU's runner does while it waits
        return collect()

    monkeypatch.setattr(small.engine.runner, "collect", collect_after_messages)
    updates = small.step()
    assert (small.load.running, small.load.waiting) == (1, 1)
    while not small.idle:
        updates += small.step()
    answers = [
        [i for update in updates if update.key == each.key for i in update.token_ids]
        for each in (staying, joining)
    ]
    assert answers == run(engine, [staying, joining])
    assert leaving.key not in {update.key for update in updates}
    assert small.load.free_pages == small.load.total_pages


def test_nan_fails_its_own_request_and_harms_neither_neighbours_nor_the_next_user_of_its_pages(
    tmp_path,
):
    engine = make_engine(poisoned_checkpoint(tmp_path, 505), kv_tokens=256)
    healthy = [request(random_prompt(length), 20, block_length=8) for length in (3, 21)]
    expected = run(engine, healthy)
    poisoned = request([505, *random_prompt(90)], 20)
    assert run(engine, [healthy[0], poisoned, healthy[1]]) == [
        expected[0],
        Failure.NOT_FINITE,
        expected[1],
    ]
    assert run(engine, [poisoned]) == [Failure.NOT_FINITE]
    assert run(engine, healthy) == expected


def test_the_queue_is_bounded_when_pages_are_what_is_short():
    engine = make_engine(kv_tokens=64, max_waiting=1)
    results = run(engine, [request(random_prompt(32), 32) for _ in range(3)])
    assert [len(results[0]), len(results[1]), results[2]] == [32, 32, Failure.QUEUE_FULL]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_tokens": 10**12}, "lower --kv-tokens"),
        ({"kv_tokens": 64, "context_length": 128}, "exceeds the KV cache's 64 positions"),
        ({"context_length": 10**6}, "exceeds the model's 32768 positions"),
    ],
)
def test_a_configuration_that_cannot_fit_fails_at_start(options, message):
    with pytest.raises(StartupError, match=message):
        make_engine(**options)
