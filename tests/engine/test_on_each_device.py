"""Rules, loops and sampling in the engine: on CPU, and in float32 on the kernels with graphs."""

import math

import pytest
import torch

from demask_shard.decoding.rules import RULES
from demask_shard.engine.waves import TWO_WAVES_FROM
from demask_shard.sampling import needs
from tests.support.checkpoints import MASK, llama_checkpoint, random_prompt
from tests.support.engines import answers, logits_of, make_engine, request, run


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def engine(device):
    return make_engine(device=device, step_tokens=512, max_waiting=10_000)


def chi_square_excess(token_ids, logits):
    """How many standard deviations the counts lie above those of draws from softmax(logits)."""
    expected = logits.double().index_fill(0, torch.tensor(MASK), -math.inf).softmax(0) * len(
        token_ids
    )
    observed, common = (
        torch.bincount(torch.tensor(token_ids), minlength=len(logits)),
        expected >= 10,
    )
    expected, observed = (
        torch.cat([each[common], each[~common].sum()[None]]) for each in (expected, observed)
    )
    freedom = len(expected) - 1
    assert freedom >= 10
    return float(((observed - expected) ** 2 / expected).sum() - freedom) / math.sqrt(2 * freedom)


@pytest.mark.parametrize("temperature", [2.5, 6.0])
def test_sampled_candidates_follow_the_softmax_of_logits_over_temperature(engine, temperature):
    prompt = random_prompt(3)
    requests = [
        request(prompt, 1, block_length=4, temperature=temperature, seed=seed)
        for seed in range(4000)
    ]
    token_ids = [token_id for [token_id] in run(engine, requests)]
    logits = logits_of(engine.model, [*prompt, MASK], 4)[3]
    assert chi_square_excess(token_ids, logits / temperature) < 4
    assert chi_square_excess(token_ids, logits / (1.25 * temperature)) > 4  # the test can tell


@pytest.mark.parametrize("rule", RULES)
def test_requests_keep_their_own_state_as_others_join_and_leave(engine, rule):
    # Short, as the soft rule feeds rounding errors back. Steps grow from 32 tokens to over 200.
    requests = [
        request(random_prompt(n * 8 + n % 3, n), 3 + n % 3, rule=rule, block_length=4)
        for n in range(1, 17)
    ]
    assert run(engine, requests, stagger=1) == [run(engine, [each])[0] for each in requests]


def test_a_head_in_row_chunks_gives_the_tokens_of_a_whole_one(engine, monkeypatch):
    requests = [
        request(random_prompt(n, n), 20, rule="fixed", steps=3, temperature=n % 2, seed=n)
        for n in range(1, 9)
    ]
    expected = run(engine, requests)
    monkeypatch.setattr(needs, "ROW_TILE", 20)
    monkeypatch.setattr(needs, "MOST_LOGITS", 0)
    assert run(engine, requests) == expected


@pytest.mark.parametrize("rule", RULES)
def test_a_request_preempted_in_the_middle_of_a_block_goes_on_unchanged(engine, device, rule):
    each = request(
        random_prompt(41),
        7,
        rule=rule,
        block_length=4,
        temperature=1.0,
        seed=2,
        max_post_edit_steps=1,
    )
    crowded = make_engine(device=device, step_tokens=32, max_running=1)
    urgent = [request([1], 1, block_length=2, priority=-1) for _ in range(4)]
    [interrupted, *_] = answers(crowded, [each, *urgent], stagger=4)
    assert interrupted.stats.preemptions
    assert [interrupted.token_ids] == run(engine, [each])


def test_many_streams_in_two_waves_get_their_own_tokens(engine):
    requests = [
        request(
            random_prompt(n % 9 + 1, n),
            4,
            rule="fixed",
            steps=2,
            block_length=4,
            temperature=n % 2,
            seed=n,
        )
        for n in range(TWO_WAVES_FROM + 3)
    ]
    assert run(engine, requests) == [run(engine, [each])[0] for each in requests]


def test_a_second_turn_on_shared_pages_gives_the_tokens_of_a_fresh_one(engine, device):
    sharing, first_turn = (
        make_engine(device=device, step_tokens=512, prefix_cache=True),
        random_prompt(100),
    )
    [answer] = run(sharing, [request(first_turn, 60)])
    second_turn = request([*first_turn, *answer, *random_prompt(9, 1)], 23)
    sharing.add(second_turn)
    while not (updates := sharing.step()):
        pass
    assert updates[0].stats.cached_tokens == 128
    assert [updates[0].token_ids] == run(engine, [second_turn])


@pytest.mark.parametrize("rule", ["threshold", "credit", "hierarchy", "fixed"])
def test_smoothed_and_cached_requests_keep_their_own_state(device, rule):
    engine = make_engine("llada", device=device, step_tokens=128)  # the longest canvases run alone
    caches = [
        {"cache": "none"},
        {"cache": "prefix"},
        {"cache": "dual", "after_look": 2, "warmup_steps": 1},
    ]
    requests = [
        request(
            random_prompt(n * 9),
            8,
            rule=rule,
            block_length=4,
            cont_weight=0.05 * (n % 2),
            **caches[n % 3],
        )
        for n in range(1, 17)
    ]
    assert run(engine, requests, stagger=1) == [run(engine, [each])[0] for each in requests]


@pytest.mark.parametrize("rule", RULES)
def test_a_logprob_is_that_of_the_raw_logits_in_the_step_that_fixed_the_token(engine, rule):
    prompt, penalty = random_prompt(7), {"penalty_lambda": 3.0, "max_post_edit_steps": 0}
    early, late = (
        request(prompt, 1, logprobs=True, rule=rule, block_length=8, temperature=9, **penalty)
        for _ in "ab"
    )
    engine.add(early)
    updates = engine.step()
    engine.add(late)
    while not engine.idle:
        updates += engine.step()
    expected = logits_of(engine.model, [*prompt, MASK], 8)[7].log_softmax(0)
    assert [update.key for update in updates] == [early.key, late.key]
    assert updates[0].logprobs == pytest.approx(updates[1].logprobs, abs=1e-2)
    assert updates[0].fixed_at == updates[1].fixed_at
    [token_id], [logprob], [step] = updates[0].token_ids, updates[0].logprobs, updates[0].fixed_at
    assert (
        step > 0
        if rule == "soft"
        else (step, logprob) == (0, pytest.approx(float(expected[token_id]), abs=1e-3))
    )


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_jacobi_gives_the_tokens_of_one_at_a_time_decoding(device, temperature, tmp_path):
    engine = make_engine(llama_checkpoint(tmp_path), None, device=device, step_tokens=48)
    prompts = [random_prompt(length) for length in (1, 2, 40, 130)]
    settings = {"max_tokens": 30, "temperature": temperature, "seed": 5}
    expected = run(engine, [request(prompt, block_length=1, **settings) for prompt in prompts])
    for block_length in (2, 8, 64):
        assert (
            run(
                engine,
                [request(prompt, block_length=block_length, **settings) for prompt in prompts],
            )
            == expected
        )
    if temperature == 0:
        assert (
            logits_of(engine.model, prompts[2] + expected[2], 1)[39:-1].argmax(1).tolist()
            == expected[2]
        )
