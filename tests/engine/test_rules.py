"""The rules, on logits made for the purpose."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demask_common.settings import Settings
from demask_shard.decoding.loops import LOOPS
from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.predictions import read_predictions
from demask_shard.engine.plan import Placement, pack
from demask_shard.kernels.noise import gumbel, noise_keys
from demask_shard.kernels.reference import summarize_logits
from tests.support.engines import on_device

VOCABULARY, MASK = 12, 0


def decode(logits_for, prompt, max_tokens, kind=BlockDiffusion, **settings):
    """Returns the canvas after each step. `logits_for` maps a list of positions to their logits."""
    loop, canvases = kind(prompt, max_tokens, Settings(**settings), MASK), []
    while not loop.finished:
        assert len(canvases) < 1000, "the rule does not end"
        segment = loop.next_segment(1000)
        rows = on_device(pack([segment], [Placement.on([0] * 9, 1)], 32).rows)
        summaries = summarize_logits(logits_for(list(segment.rows)), rows, 0, MASK)
        loop.advance(segment, *read_predictions([summaries.numpy()], [segment.rows]))
        canvases.append(list(loop.canvas))
    return canvases


@pytest.mark.parametrize(("kind", "rule"), [(kind, rule) for kind in LOOPS.values() for rule in kind.rules])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("mask_logit", [0.0, 30.0, 2000.0], ids=["flat", "mask is best", "mask is certain"])
def test_every_rule_ends_and_emits_no_mask(kind, rule, temperature, mask_logit):
    def logits_for(positions):
        return torch.zeros(len(positions), VOCABULARY).index_fill_(1, torch.tensor(MASK), mask_logit)

    canvas = decode(logits_for, [3, 4, 5], 13, kind, rule=rule, threshold=1.0, block_length=8, temperature=temperature)[
        -1
    ]
    assert canvas[:3] == [3, 4, 5]
    assert MASK not in canvas


@given(masks=st.integers(1, 32), steps=st.integers(1, 40))
def test_fixed_spreads_the_masks_evenly_and_breaks_ties_to_the_left(masks, steps):
    canvases = decode(
        lambda rows: torch.zeros(len(rows), VOCABULARY), [1], masks, rule="fixed", steps=steps, block_length=masks + 1
    )
    quotas = [masks // steps + (step < masks % steps) for step in range(min(steps, masks))]
    filled = [sum(quotas[: step + 1]) for step in range(len(quotas))]
    assert canvases == [[1] * (1 + count) + [MASK] * (masks - count) for count in filled]


def noisy_logits(seed):
    """For a block of 8 at each of 100 steps. Favourites persist from step to step, but not always."""
    draws = torch.randn(101, 8, VOCABULARY, generator=torch.Generator().manual_seed(seed))
    return 2 * draws[0] + draws[1:]


def decode_block(logits, **settings):
    steps = iter(logits)
    return decode(lambda rows: next(steps)[rows], [3], 7, block_length=8, **settings)


def candidates(logits, temperature, seed, step):
    """Each position's candidate and confidence, from whole rows of logits."""
    scores = logits + temperature * torch.from_numpy(gumbel(noise_keys(seed, range(8), step), np.arange(VOCABULARY)))
    tokens = scores.index_fill(1, torch.tensor(MASK), -torch.inf).argmax(1)
    return tokens, logits.softmax(1)[range(8), tokens]


@given(seed=st.integers(0, 10_000), temperature=st.sampled_from([0.0, 0.5, 2.0]))
def test_sparse_credit_equals_a_dense_table_at_any_temperature(seed, temperature):
    canvas, table, expected = torch.tensor([3] + [MASK] * 7), torch.zeros(8, VOCABULARY), []
    for step, logits in enumerate(noisy_logits(seed)):
        favourites, confidences = candidates(logits, 0, seed, step)
        table *= 0.8
        table[range(8), favourites] += confidences**0.2
        tokens, confidences = candidates(logits + 0.7 * table.log1p(), temperature, seed, step)
        masked = canvas == MASK
        canvas = torch.where(masked & (confidences >= min(0.9, confidences[masked].max() - 1e-5)), tokens, canvas)
        expected.append(canvas.tolist())
        if MASK not in canvas:
            break
    assert decode_block(noisy_logits(seed), rule="credit", temperature=temperature, seed=seed) == expected


@given(seed=st.integers(0, 10_000), temperature=st.sampled_from([0.0, 1.0]), most=st.integers(0, 4))
def test_joint_equals_its_definition_on_whole_logits(seed, temperature, most):
    canvas, maskless_steps, expected = torch.tensor([3] + [MASK] * 7), 0, []
    for step, logits in enumerate(noisy_logits(seed)):
        logits[range(1, 8), canvas[:-1]] -= 1.5
        tokens, confidences = candidates(logits, temperature, seed, step)
        masked = canvas == MASK
        maskless_steps += not masked.any()
        selected = masked & (confidences > 0.7)
        if masked.any() and not selected.any():
            selected[(confidences * masked).argmax()] = True
        selected |= ~masked & (confidences > 0.4) & (tokens != canvas) & (torch.arange(8) > 0)
        canvas = torch.where(selected, tokens, canvas)
        expected.append(canvas.tolist())
        if not selected.any() or (MASK not in canvas and maskless_steps >= most):
            break
    settings = {"threshold": 0.7, "edit_threshold": 0.4, "penalty_lambda": 1.5, "max_post_edit_steps": most}
    assert decode_block(noisy_logits(seed), rule="joint", temperature=temperature, seed=seed, **settings) == expected
