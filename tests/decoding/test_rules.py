"""The rules, on logits made for the purpose."""

from copy import deepcopy
from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demask_common.settings import Settings
from demask_shard.decoding.blocks import Blocks
from demask_shard.decoding.loops import LOOPS
from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.predictions import Predictions
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.traits import Traits
from demask_shard.kernels.reference import summarize_logits
from demask_shard.step.rows import greedy_rows
from demask_shard.step.segments import NO_BLEND
from tests.decoding.plain_rules import PLAIN_RULES
from tests.support.engines import on_device

VOCABULARY, MASK = 12, 0
TRAITS = Traits(mask_id=MASK, vocab_size=VOCABULARY)


def take_step(loops, logits_of):
    """Steps the loops as one cohort. `logits_of` gives a loop's logits for its whole canvas."""
    logits = np.concatenate(
        [logits_of(loop)[each.start : each.end] for loop in loops for each in loop.offer.segments]
    )
    first_tokens = list(accumulate([loop.offer.tokens for loop in loops[:-1]], initial=0))
    cohort = loops[0].form_cohort(loops, first_tokens)
    row_logits = torch.from_numpy(logits[cohort.rows.tokens]).float()
    commits = cohort.advance(summarize_logits(row_logits, on_device(cohort.rows), 0, MASK).numpy())
    cohort.settle()
    return commits


def decode(logits, prompt, max_tokens, kind=BlockDiffusion, **settings):
    """Returns the canvas after each step, when every position has the same logits at every step."""
    loop, canvases = kind(prompt, max_tokens, Settings(**settings), TRAITS), []
    while not loop.finished:
        assert len(canvases) < 1000, "the rule does not end"
        take_step([loop], lambda _: np.tile(logits, (loop.length, 1)))
        canvases.append(loop.canvas[: loop.length].tolist())
    return canvases


@pytest.mark.parametrize(
    ("kind", "rule"), [(kind, rule) for kind in LOOPS.values() for rule in kind.rules]
)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    "mask_logit", [0.0, 30.0, 2000.0], ids=["flat", "mask is best", "mask is certain"]
)
def test_every_rule_ends_and_emits_no_mask(kind, rule, temperature, mask_logit):
    logits = np.zeros(VOCABULARY)
    logits[MASK] = mask_logit
    canvas = decode(
        logits,
        [3, 4, 5],
        13,
        kind,
        rule=rule,
        threshold=1.0,
        block_length=8,
        temperature=temperature,
    )[-1]
    assert canvas[:3] == [3, 4, 5]
    assert MASK not in canvas


@given(masks=st.integers(1, 32), steps=st.integers(1, 40))
def test_fixed_spreads_the_masks_evenly_and_breaks_ties_to_the_left(masks, steps):
    canvases = decode(
        np.zeros(VOCABULARY), [1], masks, rule="fixed", steps=steps, block_length=masks + 1
    )
    quotas = [masks // steps + (step < masks % steps) for step in range(min(steps, masks))]
    assert canvases == [
        [1] * (1 + count) + [MASK] * (masks - count) for count in accumulate(quotas)
    ]


def test_hierarchy_breaks_ties_to_the_left_of_each_run():
    canvases = decode(
        np.zeros(VOCABULARY), [1], 3, rule="hierarchy", low_threshold=0.0, block_length=4
    )
    assert canvases == [[1, 1, MASK, MASK], [1, 1, 1, MASK], [1, 1, 1, 1]]


REQUESTS = st.fixed_dictionaries(
    {
        "prompt_length": st.integers(1, 20),
        "first_step": st.integers(0, 5),
        "seed": st.integers(0, 10_000),
        "temperature": st.sampled_from([0.0, 0.5, 2.0]),
        "threshold": st.sampled_from([0.0, 0.3, 0.7, 0.95]),
        "low_threshold": st.sampled_from([0.0, 0.4]),
        "edit_threshold": st.sampled_from([0.0, 0.4]),
        "penalty_lambda": st.sampled_from([0.0, 1.5]),
        "max_post_edit_steps": st.integers(0, 4),
        "steps": st.integers(1, 10),
    }
)


def noisy_logits(loop):
    """A position's favourite persists from step to step, but not always."""
    shape, seed = (loop.length, VOCABULARY), loop.settings.seed
    lasting = np.random.default_rng(seed).normal(size=shape) * (2 + 6 * (seed % 2))
    return lasting + np.random.default_rng([seed, loop.steps]).normal(size=shape)


def plain_twin(loop):
    return PLAIN_RULES[loop.settings.rule](
        loop.block_inputs.tolist(), loop.block_start, loop.settings, MASK
    )


def assert_same_inputs(loop, twin):
    [segment] = loop.offer.segments
    token_ids, shares = zip(*twin.inputs(), strict=True)
    blend = (
        np.full(len(token_ids), NO_BLEND)
        if segment.blend is None
        else segment.blend[-len(token_ids) :]
    )
    assert segment.token_ids[-len(token_ids) :].tolist() == list(token_ids)
    assert blend.tolist() == pytest.approx(
        [NO_BLEND if share is None else share for share in shares], abs=1e-5
    )


@pytest.mark.parametrize("rule", RULES)
@given(requests=st.lists(REQUESTS, min_size=1, max_size=5), block_length=st.sampled_from([1, 3, 8]))
def test_a_batched_rule_equals_the_plain_one_for_each_request(rule, requests, block_length):
    first_steps = {}
    for request in map(dict, requests):
        prompt, first_step = [3] * request.pop("prompt_length"), request.pop("first_step")
        first_steps[
            BlockDiffusion(
                prompt, 9, Settings(rule=rule, block_length=block_length, **request), TRAITS
            )
        ] = first_step
    twins = {loop: plain_twin(loop) for loop in first_steps}

    for step in range(500):
        loops = [
            loop
            for loop, first_step in first_steps.items()
            if first_step <= step and not loop.finished
        ]
        for loop in loops:
            assert_same_inputs(loop, twins[loop])
            twins[loop].apply(noisy_logits(loop)[loop.block_start : loop.block_end])
        commits = take_step(loops, noisy_logits) if loops else {}

        for index, loop in enumerate(loops):
            twin = twins[loop]
            tokens = [twin.tokens[column] for column in twin.writable]
            assert (index in commits) == twin.finished
            if not twin.finished:
                assert loop.draft() == tokens
                continue
            logprobs, block_steps = zip(
                *(twin.written[column] for column in twin.writable), strict=True
            )
            assert commits[index].token_ids == tokens
            assert commits[index].logprobs.tolist() == pytest.approx(logprobs, abs=1e-4)
            assert commits[index].fixed_at.tolist() == [
                loop.steps - twin.step + each for each in block_steps
            ]
            assert loop.canvas[twin.start : loop.block_start].tolist() == twin.tokens
            twins[loop] = plain_twin(loop)
    assert all(loop.finished for loop in first_steps)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_changes_nothing_in_place_and_fills_a_mask_that_has_come_back(name):
    rule = RULES[name]
    settings = {
        each: np.array([[getattr(Settings(steps=2, max_post_edit_steps=0), each)]])
        for each in rule.reads
    }
    logits = torch.randn(4, VOCABULARY, generator=torch.Generator().manual_seed(0))
    summaries = summarize_logits(logits, on_device(greedy_rows(range(4))), 0, MASK)
    predictions = Predictions.gather(summaries.numpy(), np.arange(4)[None])
    blocks = Blocks.opened(
        np.full((1, 4), MASK, np.int32), np.ones((1, 4), bool), rule.new_memory(4)
    )
    while not blocks.finished:
        before = deepcopy(blocks)
        after = rule.step(blocks, predictions, settings)
        np.testing.assert_equal(blocks, before)
        blocks = after

    again = np.array([[False, True, False, False]])
    remasked = blocks._replace(tokens=np.where(again, MASK, blocks.tokens), masked=again)
    assert rule.step(remasked, predictions, settings).tokens.tolist() == blocks.tokens.tolist()
