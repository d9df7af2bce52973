"""The head and the summaries of logits, against their twins and themselves in other batches."""

import math

import numpy as np
import pytest
import torch

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.tempering import Tempering
from demask_shard.kernels.weights import Weight, WeightFormat
from demask_shard.step.controls import RULED_OUT
from demask_shard.step.noise import noise_keys
from demask_shard.step.rows import COLUMN, NO_BIAS, greedy_rows
from tests.kernels.support import assert_same_bits, gpu, held_as, skip_packed_float32
from tests.support.engines import on_device


def head_rows(first_id):
    """Three rows at each of three temperatures.

    The middle one of each has biases, one of them for another rank.
    """
    bias_ids = np.full((9, 4), NO_BIAS, np.int32)
    bias_ids[1::3] = first_id + 7, NO_BIAS, first_id + 300, first_id - 1
    rows = greedy_rows(range(9))._replace(
        temperatures=np.float32([0, 0.7, 5]).repeat(3),
        noise_keys=noise_keys(-5, np.arange(9) % 3, 0),
        bias_ids=bias_ids,
        bias_amounts=np.tile(np.float32([9, 3, -2, 50]), (9, 1)),
    )
    return on_device(rows)


@pytest.mark.parametrize(
    ("width", "first_id"), [(512, 0), (9000, 9000), pytest.param(157184, 0, marks=gpu)]
)
def test_summarize_logits(width, first_id):
    logits = torch.randn(9, width) * 2
    logits[:, 11] = 20  # the mask
    logits[0, [400, 20, width - 1]] = 15  # a tie
    arguments = (logits, head_rows(first_id), first_id, first_id + 11)
    actual, expected = cuda.summarize_logits(*arguments), reference.summarize_logits(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert actual[0, COLUMN.greedy_id] == first_id + 20


@pytest.mark.parametrize(
    ("rows", "width", "ids", "first_id"),
    [
        (18, 40, 512, 0),
        (1, 42, 3000, 3000),
        *(pytest.param(n, 40, 157184, 0, marks=gpu) for n in (9, 270)),
    ],
)
def test_summarize_greedily_equals_summarizing_the_logits(dtype, rows, width, ids, first_id):
    states, head = torch.randn(rows, width, dtype=dtype), torch.randn(ids, width, dtype=dtype) / 3
    states[:, 0], head[11, 0] = 1, 30  # the mask
    head[[400, 20, ids - 1]] = states[0] / 2  # a tie
    plain = on_device(greedy_rows(range(rows)))
    expected = reference.summarize_logits(
        reference.linear_float32(states, Weight(head)), plain, first_id, first_id + 11
    )
    for kernels in (cuda, reference):
        actual = kernels.summarize_greedily(states, Weight(head), first_id, first_id + 11)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
        assert actual[0, COLUMN.greedy_id] == first_id + 20


@pytest.mark.parametrize("kernels", [cuda, reference], ids=["kernel", "twin"])
def test_summaries_of_vocabulary_slices_merge_into_that_of_the_whole(kernels):
    logits, rows = torch.randn(9, 3 * 512), head_rows(0)
    parts = [
        reference.summarize_logits(logits[:, start : start + 512], rows, start, 11)
        for start in (0, 512, 1024)
    ]
    torch.testing.assert_close(
        kernels.merge_summaries(torch.stack(parts, dim=1)),
        reference.summarize_logits(logits, rows, 0, 11),
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_logit_shows_in_its_own_summary_only(bad):
    logits = torch.randn(9, 9000)
    logits[4, 5000] = bad
    finite = cuda.summarize_logits(logits, head_rows(9000), 9000, 9011).isfinite().all(dim=1)
    assert finite.tolist() == [row != 4 for row in range(9)]


@pytest.mark.parametrize("state", [math.nan, 10.0], ids=["NaN", "one logit overflows"])
def test_a_bad_state_shows_in_its_own_greedy_summary_only(state):
    states, head = torch.eye(9, 16), torch.randn(3000, 16)
    states[4, 4], head[2000, 4] = state, 3e38
    finite = cuda.summarize_greedily(states, Weight(head), 3000, 3011).isfinite().all(dim=1)
    assert finite.tolist() == [row != 4 for row in range(9)]


def test_one_nan_among_a_greedy_rows_logits_shows():
    head = torch.randn(3000, 16)
    head[2000, 4] = math.nan
    summaries = cuda.summarize_greedily(torch.randn(2, 16), Weight(head), 0, 11)
    assert summaries[:, COLUMN.log_norm].isnan().all()


@gpu
@pytest.mark.parametrize(("ids", "width"), [(157184, 2048), (3000, 72), (3000, 42)])
def test_a_greedy_row_gets_the_same_bits_among_any_number_of_rows(dtype, ids, width):
    cuda.fix_cublas_summation_order()
    states, head = (
        torch.randn(700, width, dtype=dtype),
        Weight(torch.randn(ids, width, dtype=dtype) / 40),
    )
    whole = cuda.summarize_greedily(states, head, 0, 11)
    for count in (1, 20, 64, 65, 300):
        assert torch.equal(
            cuda.summarize_greedily(states[-count:].clone(), head, 0, 11), whole[-count:]
        ), count


@pytest.mark.parametrize(("ids", "width"), [(700, 64), pytest.param(157184, 2048, marks=gpu)])
def test_a_packed_head_gives_the_bits_of_the_fused_one(dtype, ids, width):
    skip_packed_float32(WeightFormat.PACKED, dtype)
    packed = held_as(WeightFormat.PACKED, torch.randn(1, ids, width) / 9).select(0)
    states = torch.randn(70, width, dtype=dtype)
    fused = cuda.summarize_greedily(states, Weight(packed.read(dtype)), 0, 11)
    assert_same_bits(cuda.summarize_greedily(states[:20], packed, 0, 11), fused[:20])


@pytest.mark.parametrize("ids", [37, 9000])
def test_entropy(ids):
    logits = torch.randn(6, ids) * torch.tensor([0, 1, 10, 100, 1, 1])[:, None]
    logits[4, :-2] = RULED_OUT
    logits[5] = RULED_OUT  # Another rank has all of this row's allowed tokens.
    expected = reference.entropy(logits.double(), None).float()
    torch.testing.assert_close(cuda.entropy(logits, None)[:5], expected[:5], atol=1e-5, rtol=1e-5)
    assert cuda.entropy(logits, None).isfinite().all()


@pytest.mark.parametrize("ids", [37, 5000])
def test_capping_tempering_and_probabilities(dtype, ids):
    def results(kernels, logits):
        kernels.cap_logits(logits, 30.0)
        tempering = Tempering(logits.amax(1), torch.tensor([1, 0.4, 5, 1e-30, 1]))
        measures = kernels.entropy(logits, tempering)
        tempered = kernels.probabilities(logits, tempering, measures[:, 0], dtype)
        untempered = kernels.probabilities(logits, None, logits.logsumexp(1), dtype)
        return logits, measures, tempered, untempered

    logits = torch.randn(5, ids) * torch.tensor([0.01, 1, 300, 1, 1])[:, None]
    logits[4, 3] = math.nan
    for actual, expected in zip(
        results(cuda, logits.clone()), results(reference, logits), strict=True
    ):
        tolerance = 1e-4 if actual.dtype == torch.float32 else 1e-2
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=5e-5, equal_nan=True)
