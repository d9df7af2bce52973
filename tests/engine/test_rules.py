"""The rules, on logits made for the purpose."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demask_common.settings import Settings
from demask_shard.decoding.loops.block_diffusion import BlockDiffusion
from demask_shard.decoding.rules import RULES
from demask_shard.decoding.segment import Prediction
from demask_shard.engine.plan import pack
from demask_shard.kernels.reference import summarize_logits

VOCABULARY, MASK = 12, 0


def decode(logits_for, prompt, max_tokens, **settings):
    """Returns the canvas after each step. `logits_for` maps a list of positions to their logits."""
    loop, canvases = BlockDiffusion(prompt, max_tokens, Settings(**settings), MASK), []
    while not loop.finished:
        assert len(canvases) < 1000, "the rule does not end"
        segment = loop.next_segment(1000)
        summaries = summarize_logits(logits_for(list(segment.rows)), pack([segment], [range(9)], 32).rows, 0, MASK)
        loop.advance(segment, dict(zip(segment.rows, map(Prediction._make, summaries.tolist()), strict=True)))
        canvases.append(list(loop.canvas))
    return canvases


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("mask_logit", [0.0, 30.0, 2000.0], ids=["flat", "mask is best", "mask is certain"])
def test_every_rule_ends_and_emits_no_mask(rule, temperature, mask_logit):
    def logits_for(positions):
        return torch.zeros(len(positions), VOCABULARY).index_fill_(1, torch.tensor(MASK), mask_logit)

    canvas = decode(logits_for, [3, 4, 5], 13, rule=rule, threshold=1.0, block_length=8, temperature=temperature)[-1]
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
