"""Scores from the engine, against one plain forward for each masking."""

import functools
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demask_shard.decoding import maskings
from demask_shard.decoding.answer import Scoring
from tests.support.checkpoints import MASK, random_prompt
from tests.support.engines import answers, join_updates, logits_of, make_engine, request

FULL, CAUSAL = "full", "causal"
# How each checkpoint attends, which is mostly a block length, and by how much its rows are shifted.
FAMILIES = {
    "llada2": (32, 0),
    "sdar": (4, 0),
    "fast_dllm": (32, 1),
    "llada": (FULL, 0),
    "dream": (FULL, 1),
    "nemotron": (CAUSAL, 1),
}


@functools.cache
def engine_of(name):
    return make_engine(name, step_tokens=512, prefix_cache=True)


def scoring_request(name, prompt, continuation, method="chain", samples=1, **options):
    attention, _ = FAMILIES[name]
    options["block_length"] = attention if isinstance(attention, int) else 32
    scoring = Scoring(continuation, method, samples)
    return request(prompt, len(continuation), logprobs=True, scoring=scoring, **options)


def plain_logprobs(name, text, masked):
    """[masked, vocabulary], from a forward of the text as far as those positions can see."""
    attention, shift = FAMILIES[name]
    shown = [MASK if position in masked else token for position, token in enumerate(text)]
    if attention == FULL:
        block_length = len(text)
    else:
        block_length = 1 if attention == CAUSAL else attention
        end = (max(masked) // block_length + 1) * block_length
        shown = (shown + [MASK] * block_length)[:end]
    logprobs = logits_of(engine_of(name).model, shown, block_length).log_softmax(1)
    return logprobs[[position - shift for position in masked]]


def plain_chain(name, prompt, continuation):
    text = prompt + continuation
    rows = []
    for position in range(len(prompt), len(text)):
        hidden = text[:position] + [MASK] * (len(text) - position)
        rows.append(plain_logprobs(name, hidden, [position])[0])
    return rows


def spans_of(name, prompt, continuation):
    attention, _ = FAMILIES[name]
    positions = range(len(prompt), len(prompt) + len(continuation))
    block_length = math.inf if attention == FULL else attention
    return [list(span) for _, span in itertools.groupby(positions, lambda p: p // block_length)]


def plain_sum(name, text, masked):
    logprobs = plain_logprobs(name, text, masked)
    return sum(row[text[position]].item() for position, row in zip(masked, logprobs, strict=True))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=3)
@given(prompt_length=st.sampled_from([61, 1, 32, 200]), length=st.sampled_from([9, 1, 37]))
def test_chain_scores_each_token_with_all_later_ones_masked(name, prompt_length, length):
    prompt, continuation = random_prompt(prompt_length), random_prompt(length, seed=1)
    [answer] = answers(
        engine_of(name), [scoring_request(name, prompt, continuation, top_logprobs=2)]
    )
    rows = plain_chain(name, prompt, continuation)
    assert answer.token_ids == continuation
    expected = [row[token].item() for row, token in zip(rows, continuation, strict=True)]
    assert answer.logprobs == pytest.approx(expected, abs=1e-3)
    for row, top in zip(rows, answer.top_logprobs, strict=True):
        row[MASK] = -math.inf
        assert list(top) == row.topk(2).indices.tolist()


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "nemotron"])
def test_elbo_is_the_weighted_sum_over_its_seeds_maskings(name):
    prompt, continuation = random_prompt(59), random_prompt(11, seed=1)
    expected = 0
    for span in spans_of(name, prompt, continuation):
        drawn = list(maskings.elbo(range(span[0], span[-1] + 1), samples=5, seed=3))
        for masked in (masking.masked.tolist() for masking in drawn):
            total = plain_sum(name, prompt + continuation, masked)
            expected += total * len(span) / len(masked) / len(drawn)
    asked = scoring_request(name, prompt, continuation, "elbo", samples=5, seed=3)
    assert sum(answers(engine_of(name), [asked])[0].logprobs) == pytest.approx(expected, abs=1e-2)


def test_elbo_tends_to_the_mean_over_all_orders_of_unmasking():
    prompt, continuation = random_prompt(5), random_prompt(3, seed=1)
    text, totals = prompt + continuation, []
    for order in itertools.permutations(range(5, 8)):
        rows = [plain_logprobs("llada", text, order[step:])[0] for step in range(3)]
        totals.append(
            sum(row[text[position]].item() for row, position in zip(rows, order, strict=True))
        )
    asked = scoring_request("llada", prompt, continuation, "elbo", samples=900, seed=0)
    [answer] = answers(engine_of("llada"), [asked])
    assert sum(answer.logprobs) == pytest.approx(np.mean(totals), rel=0.02)


@given(length=st.integers(2, 50), rounds=st.integers(1, 4), seed=st.integers(-(2**63), 2**63 - 1))
def test_elbo_masks_every_count_equally_often(length, rounds, seed):
    drawn = list(maskings.elbo(range(7, 7 + length), length * rounds, seed))
    assert [len(set(each.masked)) for each in drawn] == sorted([*range(1, length + 1)] * rounds)
    assert all(set(each.masked) <= set(each.span) for each in drawn)


def test_maskings_share_steps_and_the_context_is_read_once():
    driver = make_engine(step_tokens=2048, prefix_cache=True)
    prompt = random_prompt(320)
    asked = [scoring_request("llada2", prompt, random_prompt(32, seed)) for seed in (1, 2)]
    first, second = (answers(driver, [each])[0].stats for each in asked)
    assert (first.forwards, first.cached_tokens) == (2, 0)
    assert (second.forwards, second.cached_tokens) == (2, 320)


@pytest.mark.parametrize("name", ["llada2", "sdar", "fast_dllm", "llada", "nemotron"])
def test_a_text_that_fills_the_cache_is_scored_also_if_it_is_preempted(name):
    asked = scoring_request(name, random_prompt(90), random_prompt(38, seed=1))
    [expected] = answers(engine_of(name), [asked])
    driver = make_engine(name, kv_tokens=128, step_tokens=32)
    driver.add(asked)
    updates = [update for _ in range(5) for update in driver.step()]
    driver.add(scoring_request(name, [1], [2], priority=-1))
    while not driver.idle:
        updates += driver.step()
    answer = join_updates(updates)[asked.key]
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert answer.stats.preemptions == (name != "llada")
    assert driver.engine.load.free_pages == 4
