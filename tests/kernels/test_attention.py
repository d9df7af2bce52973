"""Rotary embedding and attention, against their twins and against themselves in other batches."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from demask_shard.kernels import cuda, reference
from demask_shard.kernels.batch import TokenBatch
from demask_shard.kernels.cuda import attention_plan, attention_tiles
from demask_shard.kernels.cuda.attention_tiles import KV_SPLITS, USUAL_TILE
from demask_shard.kernels.cuda.tiles import H100
from demask_shard.running.packing import pack
from demask_shard.step.pages import NO_SLOT, PAGE_SIZE, pages_for
from tests.kernels.support import (
    PAGES,
    assert_close,
    assert_same_bits,
    gpu,
    mixed_batch,
    persistent,
)
from tests.support.engines import on_device, segment


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "norms"),
    [(16, 4, 128, 32, 2), (9, 3, 48, 24, 0), (8, 1, 512, 256, 3)],
)
def test_rotate_and_store(dtype, heads, kv_heads, head_dim, pairs, norms):
    inputs, *columns = mixed_batch()
    batch = TokenBatch(inputs, *(column[::9].contiguous() for column in columns))
    batch.slots[-2:] = NO_SLOT
    qkv = torch.randn(len(batch.slots), heads + 2 * kv_heads, head_dim, dtype=dtype)
    inputs = (
        qkv,
        torch.randn(norms, head_dim, dtype=dtype) if norms else None,
        1e-2,
        torch.randn(200, 2, pairs),
    )
    cache, twin_cache = torch.zeros(2, 2, PAGES * PAGE_SIZE, kv_heads, head_dim, dtype=dtype)
    assert_close(
        cuda.rotate_and_store(*inputs, cache, batch),
        reference.rotate_and_store(*inputs, twin_cache, batch),
    )
    assert_close(cache, twin_cache)


@pytest.fixture
def multiprocessors(monkeypatch):
    """Sets how many the plan believes in.

    With few it splits no query tile, and with many nearly all.
    """

    def pretend(count):
        monkeypatch.setattr(
            attention_plan, "device_info", lambda _: H100._replace(multiprocessors=count)
        )

    return pretend


def attend(kernels, queries, cache, batch):
    _, heads, head_dim = queries.shape
    work = kernels.plan_attention(batch, heads, cache)
    return kernels.attend(queries, cache, batch, work, head_dim**-0.5)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [
        (8, 2, 128),
        (2, 2, 32),
        (6, 2, 48),
        pytest.param(2, 1, 256, marks=pytest.mark.slow),
        pytest.param(2, 1, 512, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "count", [2, pytest.param(264, marks=pytest.mark.slow)], ids=["whole tiles", "split tiles"]
)
def test_attend_reads_only_what_each_token_may_see(
    dtype, heads, kv_heads, head_dim, count, multiprocessors, monkeypatch
):
    multiprocessors(count)
    monkeypatch.setattr(attention_plan, "MERGE_COST", 0)
    batch = mixed_batch()
    queries = torch.randn(len(batch.slots), heads, head_dim, dtype=dtype)
    cache = torch.randn(2, PAGES * PAGE_SIZE, kv_heads, head_dim, dtype=dtype)
    assert cuda.plan_attention(batch, heads, cache).merges.any() == (count > 2 and head_dim <= 128)
    for page, written in [(2, 8), (1, 2), (6, 6), (8, 0), (10, 0), (15, 25)]:
        cache[:, page * PAGE_SIZE + written : (page + 1) * PAGE_SIZE] = math.nan
    cache[:, 12 * PAGE_SIZE : 12 * PAGE_SIZE + 23] = math.nan  # before the last segment's lookback
    real = batch.slots != NO_SLOT
    assert_close(
        attend(cuda, queries, cache, batch)[real], attend(reference, queries, cache, batch)[real]
    )


def batch_of(spans, **visibility):
    """Of (start, length) segments, on pages that they share."""
    segments = []
    for start, length in spans:
        pages = [number * 7 % PAGES for number in range(pages_for(start + length))]
        segments.append(segment(start, [0] * length, pages, **visibility))
    return reference.place_tokens(on_device(pack(segments)))


@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([(2144, 9), *[(3, 1)] * 70], marks=pytest.mark.slow),
        pytest.param([(30_000, 32), *[(300, 32)] * 8], marks=gpu),
        pytest.param([(0, 8000), (20_000, 32)], marks=gpu),
    ],
    ids=["more tiles than programs", "one long context", "a prefill"],
)
def test_attend_on_contexts_of_very_different_lengths(dtype, spans):
    batch = batch_of(spans)
    queries = torch.randn(len(batch.slots), 16, 32, dtype=dtype)
    cache = torch.randn(2, PAGES * PAGE_SIZE, 4, 32, dtype=dtype)
    assert_close(attend(cuda, queries, cache, batch), attend(reference, queries, cache, batch))


@pytest.mark.parametrize("head_dim", [256, 512])
@pytest.mark.parametrize("visibility", [{"block_length": 7}, {"lookback": 100}], ids=str)
def test_a_wide_head_gives_a_token_the_same_bits_in_any_query_tile(dtype, head_dim, visibility):
    queries = torch.randn(56, 2, head_dim, dtype=dtype)
    cache = torch.randn(2, PAGES * PAGE_SIZE, 1, head_dim, dtype=dtype)
    start = 4200 if cache.is_cuda else 140
    batch = batch_of([(start - 28, 56)], **visibility)
    in_a_prefill = attend(cuda, queries, cache, batch)
    assert_close(in_a_prefill, attend(reference, queries, cache, batch))
    alone = attend(cuda, queries[28:42].clone(), cache, batch_of([(start, 14)], **visibility))
    assert_same_bits(alone, in_a_prefill[28:42])


@pytest.mark.parametrize(
    ("start", "visibility"),
    [
        (2163, {"block_length": 7}),
        (2024, {"lookback": 300}),
        pytest.param(2354, {"lookback": 2224}, marks=pytest.mark.slow),
        *(pytest.param(start, {"block_length": 7}, marks=gpu) for start in (28, 168, 511, 30_002)),
    ],
)
def test_a_token_gets_the_same_bits_however_it_is_tiled_and_split(
    dtype, start, visibility, multiprocessors
):
    head_dim = 128 if torch.cuda.is_available() else 16
    queries = torch.randn(84, 4, head_dim, dtype=dtype) * 3
    cache = torch.randn(2, PAGES * PAGE_SIZE, 1, head_dim, dtype=dtype)
    multiprocessors(1)
    batch = batch_of([(start - 28, 84)], **visibility)
    in_a_prefill = attend(cuda, queries, cache, batch)
    assert_close(in_a_prefill, attend(reference, queries, cache, batch))
    for count in (1, 132):
        multiprocessors(count)
        alone = attend(cuda, queries[28:42].clone(), cache, batch_of([(start, 14)], **visibility))
        assert_same_bits(alone, in_a_prefill[28:42])


@gpu
@persistent
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 4), (7, 1), (2, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_persistent_kernel_gives_the_portable_ones_bits(heads, kv_heads, dtype, monkeypatch):
    cache = torch.randn(2, PAGES * PAGE_SIZE, kv_heads, 128, dtype=dtype)
    with_unused_slots = cache.clone()
    # These lie before one segment's lookback, and past another's end.
    with_unused_slots[:, 12 * PAGE_SIZE : 12 * PAGE_SIZE + 23] = math.nan
    with_unused_slots[:, 2 * PAGE_SIZE + 8 : 3 * PAGE_SIZE] = math.nan
    for batch, kv in [
        (mixed_batch(), with_unused_slots),
        (batch_of([(30_002, 21), *[(300, 32)] * 8], block_length=7), cache),
        (batch_of([(0, 3000), (5000, 4)], lookback=2300), cache),
        (batch_of([(2200, 16)] * 134), cache),  # Two of these are stragglers.
    ]:
        queries = torch.randn(len(batch.slots), heads, 128, dtype=dtype) * 3
        results = []
        for fewest_tokens in (0, math.inf):
            monkeypatch.setattr(attention_tiles, "FEWEST_PERSISTENT_TOKENS", fewest_tokens)
            results.append(attend(cuda, queries, kv, batch)[batch.slots != NO_SLOT])
        assert torch.equal(*results)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    spans=st.lists(
        st.tuples(st.integers(0, 9000), st.sampled_from([1, 5, 32, 5000])), min_size=1, max_size=6
    ),
    kv_heads=st.sampled_from([1, 4]),
)
def test_tasks_cover_each_token_and_split_once_and_partial_results_fit_their_buffer(
    spans, kv_heads
):
    batch = batch_of(spans)
    work = cuda.plan_attention(batch, 4 * kv_heads, torch.empty(2, 0, kv_heads, 128))
    tasks, merges, visible_to = (
        iter(work.tasks.tolist()),
        iter(work.merges.tolist()),
        batch.visible_to.tolist(),
    )
    covered = partials = 0
    while covered < len(visible_to):
        first, count, table, begin, end, split, partial = next(tasks)
        assert (first, begin, end, split) == (covered, 0, visible_to[first + count - 1], 0)
        covered += count
        if partial != -1:
            splits = min(math.ceil(end / USUAL_TILE.keys), KV_SPLITS)
            assert partial == partials
            assert next(merges) == [first, count, partials, splits]
            for split in range(1, splits):
                assert next(tasks) == [first, count, table, begin, end, split, partials + split]
            partials += splits
    assert partials <= KV_SPLITS * len(work.merges)
    assert not any(map(any, [*tasks, *merges]))


@pytest.mark.parametrize(
    ("kv_heads", "requests", "context", "split"),
    [
        (4, 33, 2048, 0),
        (4, 38, 2048, 5),
        (4, 39, 2048, 0),
        (4, 34, 64, 0),
        (8, 33, 2048, 0),
        (8, 17, 2048, 1),
        (8, 68, 2048, 2),
    ],
)
def test_the_few_query_tiles_of_a_last_lap_are_split(
    kv_heads, requests, context, split, multiprocessors, monkeypatch
):
    """Each request is one query tile, and takes one of 132 programs for each key/value head."""
    multiprocessors(132)
    hopper = H100._replace(runs_persistent_kernels=True)
    monkeypatch.setattr(attention_tiles, "device_info", lambda _: hopper)
    cache = torch.empty(2, 0, kv_heads, 128, dtype=torch.bfloat16)
    work = cuda.plan_attention(batch_of([(context, 32)] * requests), 4 * kv_heads, cache)
    split_tokens = [first for first, count, *_ in work.merges.tolist() if count]
    assert split_tokens == [32 * request for request in range(requests - split, requests)]
