"""What changes a model's fingerprint, and what must not."""

import json
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.config import ModelConfig
from demask_shard.models.loading.checkpoint import DEMO_MODEL, SINGLE_FILE, Checkpoint
from demask_shard.models.loading.chunks import CHUNK_VALUES
from demask_shard.models.loading.files import WeightsFile
from demask_shard.models.loading.read_ahead import read_chunks
from demask_shard.models.loading.sources import SafetensorsSource, digest_as_stored
from demask_shard.sglang_engine.folder import SglangCheckpoint
from demask_shard.sglang_engine.weights import SglangWeights
from tests.support.checkpoints import CHECKPOINTS, DATA, MASK, copy_checkpoint, edit_weights
from tests.support.engines import fingerprint_of

# Shards whose fingerprints differ cannot take over each other's streams. If one of these changes,
# every upgrade past that change needs a drain.
PINNED = {
    "llada": "eaeb9e98e9eb310f6f82fdaf209f29bb0ddd651d3ceeb56164420bd60deb2456",
    "llada_moe": "e4405fa6e1464162bb99243189c0d2d75313df70ae6c033e13e518ff20f16774",
    "llada2": "5a976230601d98d4c7029384e3dc934805054bc10804220e2881ee25feac07ce",
    "sdar": "af7b842e78303e769097514bd381d6f0bb5959a98eba6409fd338a787ab06af5",
}
PINNED_DEMO = "49eea836d9586d293d944361d0e18c5824482f5c118889ed71d50b35a8fc1194"
PINNED_LARGE = "4c88be5081982e86b263acc42053d5db"


def digest_of(folder):
    return read_chunks(SafetensorsSource(Checkpoint(str(folder))).chunks())


def flip_bit(path, offset, bit):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


@pytest.mark.parametrize("name", PINNED)
def test_each_family_keeps_its_fingerprint(name):
    assert fingerprint_of(DATA / name) == PINNED[name]


def test_a_model_with_a_tokenizer_keeps_its_fingerprint():
    assert fingerprint_of(DEMO_MODEL, mask_id=None, stop_id=()) == PINNED_DEMO


def test_a_weight_of_several_chunks_keeps_its_digest_and_their_order_counts(tmp_path):
    chunk_rows = CHUNK_VALUES // 128
    folder = copy_checkpoint("sdar", tmp_path, vocab_size=2 * chunk_rows)
    table = (torch.arange(2 * CHUNK_VALUES) % 251).bfloat16().view(-1, 128)
    tables = {"model.embed_tokens.weight": table, "lm_head.weight": table + 1}
    edit_weights(folder, lambda tensors: tensors.update(tables))
    assert digest_of(folder) == PINNED_LARGE
    tables["model.embed_tokens.weight"] = table.roll(chunk_rows, 0)
    edit_weights(folder, lambda tensors: tensors.update(tables))
    assert digest_of(folder) != PINNED_LARGE


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_chunks_cover_every_stored_byte_once(name):
    checkpoint = Checkpoint(str(DATA / name))
    chunks = SafetensorsSource(checkpoint).chunks()
    for path in checkpoint.weight_files():
        position = min(saved.offset for saved in WeightsFile(path).tensors.values())
        in_file = [chunk for chunk in chunks if chunk.saved.file.path == path]
        for chunk in sorted(in_file, key=lambda chunk: chunk.offset):
            assert chunk.offset == position
            position += chunk.nbytes
        assert position == path.stat().st_size


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    parent = tmp_path_factory.mktemp("copies")
    return {name: copy_checkpoint(name, parent) for name in CHECKPOINTS}


@settings(max_examples=40)
@given(name=st.sampled_from(CHECKPOINTS), bit=st.integers(0, 7), data=st.data())
def test_any_bit_of_any_tensor_counts(copies, name, bit, data):
    checkpoint = Checkpoint(str(copies[name]))
    path = data.draw(st.sampled_from(checkpoint.weight_files()))
    tensors = WeightsFile(path).tensors
    saved = tensors[data.draw(st.sampled_from(sorted(tensors)))]
    offset = saved.offset + data.draw(st.integers(0, saved.nbytes - 1))
    by_layout, as_stored = digest_of(copies[name]), digest_as_stored(checkpoint)
    flip_bit(path, offset, bit)
    try:
        assert digest_of(copies[name]) != by_layout
        assert digest_as_stored(checkpoint) != as_stored
    finally:
        flip_bit(path, offset, bit)


def test_two_weights_that_change_places_count(tmp_path):
    def swap(tensors):
        first, second = (f"model.layers.{layer}.self_attn.o_proj.weight" for layer in (0, 1))
        tensors[first], tensors[second] = tensors[second], tensors[first]

    folder = copy_checkpoint("sdar", tmp_path)
    edit_weights(folder, swap)
    assert fingerprint_of(folder) != PINNED["sdar"]


@pytest.mark.parametrize(
    ("name", "original"), [("llada2_merged", "llada2"), ("llada_moe_fused", "llada_moe")]
)
def test_the_layout_of_the_files_does_not_count(name, original):
    assert fingerprint_of(DATA / name) == PINNED[original]


def test_a_widened_copy_is_the_same_model_until_a_value_needs_the_width(tmp_path):
    folder = copy_checkpoint("sdar", tmp_path)
    edit_weights(folder, lambda tensors: tensors.update({k: v.float() for k, v in tensors.items()}))
    assert fingerprint_of(folder) == PINNED["sdar"]
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][7, -1].add_(1e-6))
    assert fingerprint_of(folder) != PINNED["sdar"]


def test_the_configs_meaning_counts_and_its_spelling_does_not(tmp_path):
    folder = copy_checkpoint("sdar", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    theta = config.pop("rope_theta")

    def fingerprint_with(**values):
        reordered = dict(reversed((config | values).items()))
        (folder / "config.json").write_text(json.dumps(reordered, indent=7))
        return fingerprint_of(folder)

    assert fingerprint_with(rope_theta=int(theta), transformers_version="9") == PINNED["sdar"]
    assert fingerprint_with(rope_parameters={"rope_theta": float(theta)}) == PINNED["sdar"]
    assert fingerprint_with(rope_theta=theta + 1) != PINNED["sdar"]


def test_the_trained_block_length_counts(tmp_path):
    first, second = (copy_checkpoint("sdar", tmp_path / str(n), block_size=n) for n in (4, 8))
    assert fingerprint_of(first) != fingerprint_of(second)


def test_a_new_config_field_counts_only_for_models_that_use_it(monkeypatch):
    @dataclass(frozen=True)
    class LaterConfig(ModelConfig):
        window: int | None = None

    def fingerprint_with(**values):
        def read_later_config(checkpoint, reader):
            recognize(checkpoint, reader)
            checkpoint.config = LaterConfig(**vars(checkpoint.config), **values)

        monkeypatch.setattr(Checkpoint, "_recognize", read_later_config)
        return fingerprint_of(DATA / "sdar")

    recognize = Checkpoint._recognize
    assert fingerprint_with() == PINNED["sdar"]
    assert fingerprint_with(window=64) != PINNED["sdar"]


def test_control_ids_and_quantization_count_and_the_dtype_does_not():
    folder = DATA / "llada2"
    assert fingerprint_of(folder, dtype="bfloat16") == PINNED["llada2"]
    for flags in ({"mask_id": 3}, {"stop_id": (3,)}, {"quantization": "fp8"}):
        assert fingerprint_of(folder, **flags) != PINNED["llada2"]


def test_sglang_has_the_native_digest_where_both_engines_serve_a_checkpoint():
    folder = str(DATA / "llada2")
    native = load_model(Checkpoint(folder), MASK, EngineOptions(device="cpu"))
    assert SglangWeights(SglangCheckpoint(folder)).digest() == native.digest


def test_every_tensor_and_config_key_counts_where_only_sglang_serves_a_checkpoint(tmp_path):
    def digest_with(case, method, scale):
        folder = copy_checkpoint("sdar", tmp_path / case, quantization_config={"method": method})
        tensors = {"packed": torch.ones(3, 5, dtype=torch.int8), "scale": torch.tensor(scale)}
        save_file(tensors, folder / SINGLE_FILE)
        return SglangWeights(SglangCheckpoint(str(folder))).digest()

    original = digest_with("original", "awq", 1.0)
    assert digest_with("copy", "awq", 1.0) == original
    assert digest_with("other scale", "awq", 2.0) != original
    assert digest_with("other method", "gptq", 1.0) != original
