"""Penalties and cut-offs: the kernels against their twins, and the twins against transformers."""

import itertools
import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.reference.controls import kept_tokens
from demask_shard.step.controls import ALL_TOKENS, RULED_OUT, Adjustments
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import COLUMN, greedy_rows
from tests.kernels.support import gpu
from tests.support.engines import on_device

MASK = 11
CUT_OFFS = list(itertools.product([ALL_TOKENS, 1, 7, 10**6], [1, 0, 0.6], [0, 0.2]))


def sampled_rows(count):
    temperatures = np.resize(np.float32([0.5, 1, 3, 20, 2]), count)
    keys = noise_keys(3, np.arange(count), 0)
    return on_device(greedy_rows(range(count))._replace(temperatures=temperatures, noise_keys=keys))


def cut(kernels, logits, rows, cut_offs):
    summaries = reference.summarize_logits(logits, rows, 0, MASK)
    kernels.cut_candidates(summaries, logits, rows, cut_offs, MASK)
    return summaries


@pytest.mark.parametrize("temperature", [0.3, 1.0, 4.0])
def test_the_twin_keeps_the_tokens_that_transformers_keeps(temperature):
    logits = torch.randn(20, 300) * 3
    for top_k, top_p, min_p in CUT_OFFS:
        scores = logits.double() / temperature
        for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            scores = warper(None, scores)
        cut_offs = torch.tensor([[top_k, top_p, min_p]] * 20, dtype=torch.float32)
        kept = kept_tokens(logits, torch.full((20, 1), temperature), cut_offs)
        assert torch.equal(kept, scores.isfinite()), (top_k, top_p, min_p)


@pytest.mark.parametrize(
    ("width", "has_ties"),
    [(500, False), (500, True), (5000, False), pytest.param(157184, False, marks=gpu)],
)
def test_cut_candidates(width, has_ties):
    logits = torch.randn(len(CUT_OFFS), width) * 2
    logits = logits.round() if has_ties else logits
    logits[::2] -= 8  # All their logits are negative.
    logits[::3, 100:] = RULED_OUT
    logits[:, MASK] = 20
    arguments = (logits, sampled_rows(len(logits)), torch.tensor(CUT_OFFS, dtype=torch.float32))
    expected = cut(reference, *arguments)
    torch.testing.assert_close(cut(cuda, *arguments), expected, rtol=0, atol=1e-3)
    uncut = reference.summarize_logits(*arguments[:2], 0, MASK)
    assert (uncut[:, COLUMN.candidate_id] != expected[:, COLUMN.candidate_id]).sum() > 10


@pytest.mark.parametrize("kernels", [cuda, reference], ids=["kernel", "twin"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_logit_ends_the_cut_and_stays_in_its_own_row(kernels, bad):
    logits = torch.randn(3, 500)
    logits[0, 40], logits[1] = bad, bad
    summaries = cut(kernels, logits, sampled_rows(3), torch.tensor([[5, 0.5, 0.1]] * 3))
    assert summaries.isfinite().all(dim=1).tolist() == [False, False, True]


@pytest.mark.parametrize("first_id", [0, 500])
def test_adjust_logits(first_id):
    token_ids = torch.cat([torch.randperm(1000)[:600], torch.randperm(1000)[:9]]).int()
    adjustments = Adjustments(token_ids, torch.randn(609), torch.rand(609) + 0.5, torch.randn(609))
    spans = torch.tensor([[0, 600], [0, 600], [0, 0], [600, 609]], dtype=torch.int32)
    logits = torch.randn(4, 500)
    actual, expected = logits.clone(), logits.clone()
    cuda.adjust_logits(actual, spans, adjustments, first_id)
    reference.adjust_logits(expected, spans, adjustments, first_id)
    torch.testing.assert_close(actual, expected)
    assert (actual != logits).any(dim=1).tolist() == [True, True, False, True]
