"""Each Triton kernel against its PyTorch twin: compiled on a GPU, interpreted elsewhere."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from demask_shard.decoding.segment import Segment
from demask_shard.engine.plan import Placement, pack
from demask_shard.kernels import cuda, reference
from demask_shard.kernels.batch import NO_SLOT, PAGE_SIZE, RowBatch, TokenBatch
from demask_shard.kernels.cuda import pieces
from demask_shard.kernels.cuda.tiles import H100
from demask_shard.kernels.experts import Choices, ExpertMatrices, quantize
from demask_shard.kernels.routing import RoutingRule
from tests.support.engines import on_device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes unused lanes too
gpu = pytest.mark.gpu
PAGES = 16


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < (1e-5 if actual.dtype == torch.float32 else 1e-2)


def mixed_batch(group_size=1) -> TokenBatch:
    """A prefill, a commit with the next block, a causal draft and a window, on scattered pages."""
    segments = [
        Segment(0, [0] * 40, mixes={3: 0.25, 4: 1.0, 5: 0.0}),
        Segment(96, [0] * 64),
        Segment(29, [0] * 5),
        Segment(10, [0] * 21, smoothing={12: 0.3}),
    ]
    tables = [[7, 2], [5, 0, 11, 3, 9], [14, 1], [4, 13, 6]]
    return on_device(
        pack(segments, list(map(Placement.on, tables, [8, 32, 1, 70])), cuda.tile_tokens(group_size)).tokens
    )


@pytest.mark.parametrize("smoothing", [False, True])
def test_blend_inputs(dtype, smoothing):
    batch = mixed_batch()
    embedded, mask = torch.randn(len(batch.slots), 96, dtype=dtype), torch.randn(96, dtype=dtype)
    kept = torch.full((PAGES * PAGE_SIZE, 96), math.nan, dtype=dtype)
    kept[batch.slots[batch.smoothing > 0]] = torch.randn(96, dtype=dtype)
    arguments = (embedded, mask, kept if smoothing else None, batch)
    assert_close(cuda.blend_inputs(*arguments), reference.blend_inputs(*arguments))


@pytest.mark.parametrize("width", [96, 2048])
def test_add_rms_norm(dtype, width):
    update, residual = torch.randn(2, 5, width, dtype=dtype)
    weight, twin_residual = torch.randn(width, dtype=dtype), residual.clone()
    expected = reference.add_rms_norm(update, twin_residual, weight, 0.1)
    assert_close(cuda.add_rms_norm(update, residual, weight, 0.1), expected)
    assert torch.equal(residual, twin_residual)


@pytest.mark.parametrize("width", [96, 2048])
def test_choices_add_up_alone_or_in_the_norm_whatever_those_of_weight_zero_hold(dtype, width):
    choices = Choices(torch.randn(5, 3, width, dtype=dtype), torch.randn(5, 3))
    choices.results[1:3, 2], choices.weights[1:3, 2] = math.nan, 0
    assert_close(cuda.sum_choices(choices), reference.sum_choices(choices))
    residual, weight = torch.randn(5, width, dtype=dtype), torch.randn(width, dtype=dtype)
    twin_residual = residual.clone()
    expected = reference.add_rms_norm(choices, twin_residual, weight, 0.1)
    assert_close(cuda.add_rms_norm(choices, residual, weight, 0.1), expected)
    assert_close(residual, twin_residual)


def test_gated_silu(dtype):
    gate_up = torch.randn(3, 2 * 1100, dtype=dtype)
    assert_close(cuda.gated_silu(gate_up.clone()), reference.gated_silu(gate_up))


def test_linear_float32(dtype):
    x, weight = torch.randn(7, 128, dtype=dtype), torch.randn(24, 128, dtype=dtype)
    assert_close(cuda.linear_float32(x, weight), reference.linear_float32(x, weight))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "normed"), [(16, 4, 128, 32, True), (9, 3, 48, 24, False)]
)
def test_rotate_and_store(dtype, heads, kv_heads, head_dim, pairs, normed):
    batch = TokenBatch._make(column[::9].contiguous() for column in mixed_batch())
    batch.slots[-2:] = NO_SLOT
    qkv = torch.randn(len(batch.slots), heads + 2 * kv_heads, head_dim, dtype=dtype)
    inputs = (qkv, torch.randn(2, head_dim, dtype=dtype) if normed else None, 1e-2, torch.randn(200, 2, pairs))
    cache, twin_cache = torch.zeros(2, 2, PAGES * PAGE_SIZE, kv_heads, head_dim, dtype=dtype)
    assert_close(cuda.rotate_and_store(*inputs, cache, batch), reference.rotate_and_store(*inputs, twin_cache, batch))
    assert_close(cache, twin_cache)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (2, 2, 32), (6, 2, 48)])
@pytest.mark.parametrize("multiprocessors", [2, 132], ids=["whole tiles", "cut tiles"])
def test_attend_reads_only_what_each_token_may_see(dtype, heads, kv_heads, head_dim, multiprocessors, monkeypatch):
    monkeypatch.setattr(pieces, "card_of", lambda _: H100._replace(multiprocessors=multiprocessors))
    batch = mixed_batch(heads // kv_heads)
    batch = batch._replace(tiles=torch.cat([batch.tiles, torch.zeros_like(batch.tiles[:2])]))
    work = cuda.divide_attention(batch, kv_heads)
    assert work.joins.any() == (multiprocessors > 2)
    queries = torch.randn(len(batch.slots), heads, head_dim, dtype=dtype)
    cache = torch.randn(2, PAGES * PAGE_SIZE, kv_heads, head_dim, dtype=dtype)
    for page, written in [(2, 8), (1, 2), (6, 6), (8, 0), (10, 0)]:
        cache[:, page * PAGE_SIZE + written : (page + 1) * PAGE_SIZE] = math.nan
    expected = reference.attend(queries, cache, batch, reference.divide_attention(batch, kv_heads))
    assert_close(cuda.attend(queries, cache, batch, work), expected)


def causal_batch(spans) -> TokenBatch:
    """Of (start, length) segments, on pages that they share."""
    segments = [Segment(start, [0] * length) for start, length in spans]
    tables = [[n * 7 % PAGES for n in range(sum(span) // PAGE_SIZE + 1)] for span in spans]
    return on_device(pack(segments, [Placement.on(table, 1) for table in tables], 16).tokens)


@pytest.mark.parametrize(
    "spans",
    [
        [(1020, 9), *[(3, 1)] * 70],
        pytest.param([(30_000, 32), *[(300, 32)] * 8], marks=gpu),
        pytest.param([(0, 8000), (20_000, 32)], marks=gpu),
    ],
    ids=["more tiles than programs", "one long context", "a prefill"],
)
def test_attend_on_contexts_of_very_different_lengths(dtype, spans):
    batch = causal_batch(spans)
    work = cuda.divide_attention(batch, 4)
    queries = torch.randn(len(batch.slots), 16, 32, dtype=dtype)
    cache = torch.randn(2, PAGES * PAGE_SIZE, 4, 32, dtype=dtype)
    expected = reference.attend(queries, cache, batch, reference.divide_attention(batch, 4))
    assert_close(cuda.attend(queries, cache, batch, work), expected)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    spans=st.lists(st.tuples(st.integers(0, 9000), st.sampled_from([1, 5, 32, 5000])), min_size=1, max_size=6),
    kv_heads=st.sampled_from([1, 4]),
)
def test_pieces_cover_each_tiles_context_once_and_parts_fit_their_buffer(spans, kv_heads):
    batch = causal_batch(spans)
    work = cuda.divide_attention(batch, kv_heads)
    rows, joins, horizons, parts = iter(work.pieces.tolist()), iter(work.joins.tolist()), batch.horizons.tolist(), 0
    for first, count, table in batch.tiles.tolist():
        own, covered = [], 0
        while covered < horizons[first + count - 1]:
            *tile, begin, end, part = next(rows)
            assert (tile, begin) == ([first, count, table], covered)
            own, covered = [*own, part], end
        assert covered == horizons[first + count - 1]
        assert own == (list(range(parts, parts + len(own))) if len(own) > 1 else [-1])
        if len(own) > 1:
            assert next(joins) == [first, count, parts, len(own)]
            parts += len(own)
        assert len(own) <= pieces.MOST_PARTS
    assert parts <= 2 * len(work.joins)
    assert not any(map(any, [*rows, *joins]))


RULES = {
    "llada2": (256, RoutingRule(8, True, 8, 4, True, 2.5, 1, range(256))),
    "softmax": (16, RoutingRule(4, False, 1, 1, False, 1.0, 0, range(16))),
    "odd sizes, partly held": (18, RoutingRule(3, True, 3, 2, True, 1.5, 2, range(6, 12))),
}


def route(kernels, logits, bias, rule, slots):
    return kernels.route(logits, bias, rule, slots, torch.zeros(len(rule.held) + rule.num_shared, dtype=torch.int32))


def routing_inputs(name, tokens):
    experts, rule = RULES[name]
    slots = torch.arange(tokens, dtype=torch.int32)
    slots[-2:] = NO_SLOT
    return torch.randn(tokens, experts), torch.randn(experts) * 0.2 - 1, rule, slots


@pytest.mark.parametrize("name", RULES)
def test_route(name):
    inputs = routing_inputs(name, tokens=24)
    actual, expected = route(cuda, *inputs), route(reference, *inputs)
    assert_close(actual.weights, expected.weights)
    assert torch.equal(actual.counts, expected.counts)
    for pairs, twin_pairs, count in zip(actual.pairs, expected.pairs, expected.counts, strict=True):
        assert sorted(pairs[:count].tolist()) == twin_pairs[:count].tolist()


def test_a_nan_token_still_routes_to_distinct_real_experts():
    logits, bias, rule, slots = routing_inputs("llada2", tokens=3)
    routing = route(cuda, logits.fill_(math.nan), bias, rule, slots)
    assert routing.counts.sum() == rule.top_k + rule.num_shared
    assert routing.counts.max() == 1
    assert routing.weights[0, : rule.top_k].isnan().all()


@pytest.mark.parametrize(
    ("name", "tokens", "width", "expert_size"),
    [
        ("softmax", 280, 64, 32),
        ("odd sizes, partly held", 21, 80, 48),
        *(pytest.param("llada2", tokens, 2048, 512, marks=gpu) for tokens in (32, 256, 2048, 8192)),
    ],
)
@pytest.mark.parametrize("fp8", [False, True], ids=["wide", "fp8"])
def test_run_experts(dtype, name, tokens, width, expert_size, fp8):
    routing = route(reference, *routing_inputs(name, tokens))
    held = len(routing.counts)
    x = torch.randn(tokens, width, dtype=dtype)
    gate_up = torch.randn(held, 2 * expert_size, width, dtype=dtype) / math.sqrt(width)
    down = torch.randn(held, width, expert_size, dtype=dtype)
    matrices = [ExpertMatrices(*quantize(each)) if fp8 else ExpertMatrices(each) for each in (gate_up, down)]
    actual, expected = cuda.run_experts(x, *matrices, routing), reference.run_experts(x, *matrices, routing)
    assert_close(reference.sum_choices(actual), reference.sum_choices(expected))


def head_rows(first_id) -> RowBatch:
    biases = {1: {first_id + 7: 9.0, first_id + 300: -2.0, first_id - 1: 50.0}}
    segments = [Segment(0, [0] * 3, range(3), temperature, seed=-5, biases=biases) for temperature in (0, 0.7, 5)]
    return on_device(pack(segments, [Placement.on([0], 3)] * 3, 32).rows)


@pytest.mark.parametrize(("width", "first_id"), [(512, 0), (9000, 9000), pytest.param(157184, 0, marks=gpu)])
def test_summarize_logits(width, first_id):
    logits = torch.randn(9, width) * 2
    logits[:, 11] = 20  # the mask
    logits[0, [400, 20, width - 1]] = 15  # a tie
    arguments = (logits, head_rows(first_id), first_id, first_id + 11)
    actual, expected = cuda.summarize_logits(*arguments), reference.summarize_logits(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert actual[0, 1] == first_id + 20


@pytest.mark.parametrize(
    ("rows", "width", "ids", "first_id"),
    [(18, 40, 512, 0), (1, 42, 3000, 3000), *(pytest.param(n, 40, 157184, 0, marks=gpu) for n in (9, 270))],
)
def test_summarize_greedily_equals_summarizing_the_logits(dtype, rows, width, ids, first_id):
    states, head = torch.randn(rows, width, dtype=dtype), torch.randn(ids, width, dtype=dtype) / 3
    states[:, 0], head[11, 0] = 1, 30  # the mask
    head[[400, 20, ids - 1]] = states[0] / 2  # a tie
    plain = on_device(pack([Segment(0, [0] * rows, range(rows))], [Placement.on([0] * 9, 1)], 32).rows)
    expected = reference.summarize_logits(reference.linear_float32(states, head), plain, first_id, first_id + 11)
    for kernels in (cuda, reference):
        actual = kernels.summarize_greedily(states, head, first_id, first_id + 11)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
        assert actual[0, 1] == first_id + 20


@pytest.mark.parametrize("kernels", [cuda, reference], ids=["kernel", "twin"])
def test_summaries_of_parts_merge_into_that_of_the_whole(kernels):
    logits, rows = torch.randn(9, 3 * 512), head_rows(0)
    parts = [reference.summarize_logits(logits[:, start : start + 512], rows, start, 11) for start in (0, 512, 1024)]
    torch.testing.assert_close(
        kernels.merge_summaries(torch.stack(parts, dim=1)), reference.summarize_logits(logits, rows, 0, 11)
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
    finite = cuda.summarize_greedily(states, head, 3000, 3011).isfinite().all(dim=1)
    assert finite.tolist() == [row != 4 for row in range(9)]
