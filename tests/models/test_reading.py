"""The pass over a checkpoint's files: what it loads, how far it reads ahead, and how it fails."""

import logging
import os
import threading
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from demask_common.errors import StartupError
from demask_shard.kernels import kernels_for
from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading import chunks, read_ahead
from demask_shard.models.loading.checkpoint import SINGLE_FILE, Checkpoint
from demask_shard.models.loading.files import WeightsFile
from demask_shard.models.loading.read_ahead import CPU, read_chunks
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.models.loading.weights import load_weights
from demask_shard.models.transformer import Transformer
from demask_shard.parallel.split import Split
from tests.support.checkpoints import CHECKPOINTS, DATA, MASK, copy_checkpoint
from tests.support.servers import wait_until


@pytest.fixture
def small_reads(monkeypatch):
    """A tiny checkpoint then takes as many reads as a large one does."""
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 1024)
    monkeypatch.setattr(read_ahead, "SPAN_BYTES", 1)


def chunks_in(folder):
    return SafetensorsSource(Checkpoint(str(folder))).chunks()


def empty_share(checkpoint, split, expert_format):
    backend = Backend(
        device=CPU,
        dtype=torch.float32,
        kernels=kernels_for(CPU),
        split=split,
        expert_format=expert_format,
    )
    layers = checkpoint.family.describe_layers(checkpoint.config)
    return Transformer(checkpoint.config, layers, MASK, backend)


@settings(max_examples=25)
@given(
    name=st.sampled_from(CHECKPOINTS),
    chunk_values=st.integers(500, 20_000),
    span_bytes=st.integers(1, 100_000),
    expert_format=st.sampled_from(WeightFormat),
    data=st.data(),
)
def test_any_rank_gets_the_values_that_safetensors_gives_however_reads_are_cut(
    name, chunk_values, span_bytes, expert_format, data
):
    checkpoint = Checkpoint(str(DATA / name))
    tp = data.draw(st.sampled_from([1, 2, 4]))
    ep = data.draw(st.sampled_from([1, tp])) if checkpoint.config.moe else 1
    split = Split(data.draw(st.integers(0, tp - 1)), tp, ep)
    source = SafetensorsSource(checkpoint)
    copies = empty_share(checkpoint, split, expert_format).weight_copies(source.layout)
    with (
        patch.object(chunks, "CHUNK_VALUES", chunk_values),
        patch.object(read_ahead, "SPAN_BYTES", span_bytes),
    ):
        load_weights(copies, source)

    tensors = {}
    for path in checkpoint.weight_files():
        tensors |= load_file(path)
    plain_copies = empty_share(checkpoint, split, expert_format).weight_copies(source.layout)
    for (loaded, stored), (expected, _) in zip(copies, plain_copies, strict=True):
        expected.write(tensors[stored.name][stored.slices])
        assert torch.equal(loaded.read(torch.float32), expected.read(torch.float32)), stored


@pytest.mark.usefixtures("small_reads")
def test_reads_overlap_and_stay_a_bounded_way_ahead_of_their_use(monkeypatch):
    every_chunk = chunks_in(DATA / "sdar")
    assert len(every_chunk) > 4 * read_ahead.SPANS_AHEAD
    all_in_flight = threading.Barrier(read_ahead.STREAMS, timeout=60)
    read_into = WeightsFile.read_into
    lock = threading.Lock()
    buffers, used = [], []

    def slow_read(file, buffer, offset):
        with lock:
            buffers.append(buffer.data_ptr())
            is_among_the_first = len(buffers) <= read_ahead.STREAMS
        if is_among_the_first:
            all_in_flight.wait()
        read_into(file, buffer, offset)

    def use(chunk, values):
        assert threading.current_thread() is caller
        if not used:
            wait_until(lambda: len(buffers) >= read_ahead.SPANS_AHEAD)
        assert len(buffers) <= len(used) + read_ahead.SPANS_AHEAD
        used.append(chunk)

    caller = threading.current_thread()
    monkeypatch.setattr(WeightsFile, "read_into", slow_read)
    read_chunks(every_chunk, wanted=set(every_chunk), use=use)
    assert used == sorted(every_chunk, key=lambda chunk: chunk.offset)
    assert len(buffers) == len(every_chunk)
    assert len(set(buffers)) == read_ahead.SPANS_AHEAD


@pytest.mark.usefixtures("small_reads")
def test_progress_is_logged_on_the_way_and_at_the_end(monkeypatch, caplog):
    monkeypatch.setattr(read_ahead, "PROGRESS_SECONDS", 0)
    with caplog.at_level(logging.INFO, logger=read_ahead.log.name):
        read_chunks(chunks_in(DATA / "sdar"))
    done = [record.args[0] for record in caplog.records]
    total = caplog.records[0].args[1]
    assert done == sorted(done)
    assert 0 < done[0] < done[-1] == total
    assert caplog.messages[-1].endswith("0:00:00 left")


def test_a_file_that_does_not_answer_is_named_in_the_log(monkeypatch, caplog):
    read_into = WeightsFile.read_into

    def read_once_named(*arguments):
        wait_until(lambda: f"still waiting for {DATA / 'sdar' / SINGLE_FILE}" in caplog.text)
        read_into(*arguments)

    expected = read_chunks(chunks_in(DATA / "sdar"))
    monkeypatch.setattr(read_ahead, "SLOW_READ_SECONDS", 0.01)
    monkeypatch.setattr(WeightsFile, "read_into", read_once_named)
    assert read_chunks(chunks_in(DATA / "sdar")) == expected


@pytest.mark.usefixtures("small_reads")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: os.truncate(path, 10_000), "truncated or changed"),
        (lambda path: path.write_bytes(path.read_bytes()[:-2] + b"ab"), "truncated or changed"),
        (lambda path: path.unlink(), "cannot read"),
    ],
    ids=["truncated", "rewritten", "removed"],
)
def test_a_file_that_changes_during_a_load_is_named(tmp_path, spoil, message):
    folder = copy_checkpoint("sdar", tmp_path)
    every_chunk = chunks_in(folder)
    first = min(every_chunk, key=lambda chunk: chunk.offset)
    with pytest.raises(StartupError, match=message) as raised:
        read_chunks(every_chunk, wanted={first}, use=lambda *_: spoil(folder / SINGLE_FILE))
    assert str(folder / SINGLE_FILE) in str(raised.value)


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file_is_refused_before_any_weight_is_read(tmp_path, size):
    path = copy_checkpoint("sdar", tmp_path) / SINGLE_FILE
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(StartupError, match="truncated or damaged"):
        chunks_in(path.parent)
