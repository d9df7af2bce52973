"""The loops and rules that single families bring, in the engine."""

import functools
from dataclasses import replace

import pytest

from demask_shard.step.segments import Pass
from tests.support.checkpoints import random_prompt
from tests.support.engines import answers, join_updates, make_engine, request
from tests.support.traces import load_traces
from tests.support.ways import OWN_WAYS

EXACT = [name for name in OWN_WAYS if name != "scheduled"]
STEERED = {"top_p": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "top_logprobs": 2}


@functools.cache
def engine_of(family, **options):
    return make_engine(family, **options)


def requests_for(way):
    """A greedy one, a sampled one and a steered one, whose prompts begin alike."""
    _, settings = OWN_WAYS[way]
    variants = [(70, {}), (5, {"temperature": 1.0}), (96, {"temperature": 0.8, **STEERED})]
    return [
        request(random_prompt(96)[:length], 37, logprobs=True, seed=length, **settings, **more)
        for length, more in variants
    ]


@functools.cache
def undisturbed(way):
    family, _ = OWN_WAYS[way]
    return [answers(engine_of(family), [each])[0] for each in requests_for(way)]


def assert_undisturbed(way, actual):
    for answer, expected in zip(actual, undisturbed(way), strict=True):
        assert len(answer.token_ids) == 37
        assert (answer.token_ids, answer.fixed_at) == (expected.token_ids, expected.fixed_at)
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        assert answer.stats.steps == expected.stats.steps
        assert list(map(list, answer.top_logprobs)) == list(map(list, expected.top_logprobs))


@pytest.mark.slow
@pytest.mark.parametrize("way", EXACT)
def test_small_chunks_the_prefix_cache_and_preemption_at_any_stage_change_nothing(way):
    family, _ = OWN_WAYS[way]
    driver = make_engine(family, prefix_cache=True, step_tokens=70, max_running=3)
    requests = requests_for(way)
    driver.add(*requests)
    updates, steps = [], 0
    while not driver.idle:
        steps += 1
        if steps in (3, 8, 14, 21, 29, 38):
            driver.add(
                *(
                    replace(
                        each,
                        key=-each.key - 1 - 1000 * steps,
                        prompt=[1],
                        max_tokens=1,
                        priority=-1,
                    )
                    for each in requests
                )
            )
        updates += driver.step()
    interrupted = [join_updates(updates)[each.key] for each in requests]
    assert all(answer.stats.preemptions for answer in interrupted)
    assert_undisturbed(way, interrupted)

    again = answers(driver, requests)
    assert again[2].stats.cached_tokens >= 64
    assert_undisturbed(way, again)
    scheduler = driver.engine.groups.schedulers[0]
    assert all(pool.free == pool.total for pool in (scheduler.pool, scheduler.window_pool))


@pytest.mark.parametrize("way", OWN_WAYS)
def test_an_answer_goes_on_from_its_first_commit_as_it_would_have(way):
    family, _ = OWN_WAYS[way]
    driver, requests = engine_of(family), requests_for(way)
    wholes = undisturbed(way)
    remainders = []
    for each, whole in zip(requests, wholes, strict=True):
        done = each.settings.block_length
        if driver.engine._loop.whole_blocks:
            done -= len(each.prompt) % done
        prompt = each.prompt + whole.token_ids[:done]
        remainders.append(replace(each, prompt=prompt, max_tokens=37 - done, answer_tokens=done))
    for rest, whole, moved in zip(remainders, wholes, answers(driver, remainders), strict=True):
        assert moved.token_ids == whole.token_ids[rest.answer_tokens :]


def test_self_speculation_and_the_jacobi_loop_give_the_answer_of_one_token_at_a_time():
    driver, requests = engine_of("nemotron"), requests_for("speculative")
    expected = [answer.token_ids for answer in undisturbed("speculative")]
    for changes in (
        {"loop": "jacobi", "block_length": 1},
        {"loop": "jacobi"},
        {"block_length": 1},
        {"draft_adapter": False, "threshold": 0.6},
    ):
        changed = [replace(each, settings=replace(each.settings, **changes)) for each in requests]
        assert [answer.token_ids for answer in answers(driver, changed)] == expected


@pytest.mark.parametrize(
    "case",
    [case for case in load_traces("nemotron") if "drafts" in case],
    ids=lambda case: case["name"],
)
def test_drafts_are_those_of_the_authors_code(case):
    params = case["params"]
    settings = {name: params[name] for name in ("loop", "threshold", "block_length")}
    one = request(
        case["prompt"],
        params["gen_length"],
        [params["eos_id"]],
        draft_adapter=params["adapter"],
        **settings,
    )
    driver = engine_of("nemotron")
    driver.add(one)
    drafts = []
    while not driver.idle:
        driver.step()
        job = driver.engine.groups.jobs.get(one.key)
        if job and not job.loop.is_drafting:
            drafts.append(job.loop.draft())
            assert all(each.kind is Pass.PLAIN for each in job.loop.offer.segments)
    assert drafts == case["drafts"]


def test_a_draft_is_cut_at_the_end_of_the_context():
    one = request(random_prompt(50), 14, loop="speculative", threshold=0, block_length=32)
    [expected] = answers(engine_of("nemotron"), [one])
    [answer] = answers(make_engine("nemotron", kv_tokens=64), [one])
    assert answer.token_ids == expected.token_ids


@pytest.mark.parametrize("way", ["seeded", "subblock"])
def test_a_seed_that_is_a_stop_id_ends_the_request_without_a_step(way):
    family, settings = OWN_WAYS[way]
    prompt = random_prompt(32)
    [free] = answers(engine_of(family), [request(prompt, 8, **settings)])
    [answer] = answers(engine_of(family), [request(prompt, 8, free.token_ids[:1], **settings)])
    assert (answer.token_ids, answer.stats.steps) == (free.token_ids[:1], 0)


@pytest.mark.parametrize("way", ["seeded", "subblock", "canvas", "indel", "scheduled"])
def test_logit_bias_and_min_tokens_reach_every_position(way):
    family, settings = OWN_WAYS[way]
    steering = {"logit_bias": {7: 100}, "min_tokens": 35}
    [answer] = answers(
        engine_of(family), [request(random_prompt(32), 40, [7], **steering, **settings)]
    )
    assert answer.token_ids.index(7) == 35


@pytest.mark.parametrize("rule", ["threshold", "joint", "soft", "indel"])
def test_llada2_2_never_returns_an_edit_token_however_much_it_is_favoured(rule):
    one = request(
        random_prompt(9),
        20,
        rule=rule,
        steps=4,
        max_post_edit_steps=2,
        logit_bias={508: 50, 509: 50},
    )
    [answer] = answers(engine_of("llada2_2"), [one])
    assert len(answer.token_ids) == 20
    assert max(answer.token_ids) < 508


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_shifted_models_window_holds_the_row_before_its_block(cache):
    settings = {"cache": cache, "block_length": 8, "rule": "fixed", "steps": 3, "cont_weight": 0.3}
    without, least = (
        request(random_prompt(9), 16, prefix_look=look, **settings) for look in (0, 1)
    )
    first, second = answers(engine_of("dream"), [without, least])
    assert first.token_ids == second.token_ids


@pytest.mark.parametrize("way", OWN_WAYS)
def test_a_tokens_alternatives_come_from_the_row_that_gave_it_and_are_all_text(way):
    family, settings = OWN_WAYS[way]
    requests = [
        request(random_prompt(9, seed), 40, logprobs=True, top_logprobs=20, **settings)
        for seed in range(3)
    ]
    for answer in answers(engine_of(family), requests):
        for token_id, logprob, top in zip(
            answer.token_ids, answer.logprobs, answer.top_logprobs, strict=True
        ):
            assert len(top) == 20
            assert top[token_id] == pytest.approx(logprob, abs=1e-4)
            assert way != "indel" or not top.keys() & {508, 509}


def test_a_deletion_moves_no_stop_id_to_within_min_tokens():
    settings = {"rule": "indel", "edit_threshold": 0.9, "max_post_edit_steps": 4, "min_tokens": 16}
    requests = [
        request(random_prompt(5, seed), 27, [7], logit_bias={7: 30, 508: 12}, steps=8, **settings)
        for seed in range(12)
    ]
    assert (
        min(answer.token_ids.index(7) for answer in answers(engine_of("llada2_2"), requests)) >= 16
    )
