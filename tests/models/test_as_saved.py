"""Checkpoints as trainers and people save them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import INDEX, SINGLE_FILE, Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.server.description import describe, trained_block_length
from demask_shard.server.options import ShardConfig, ShardOptions
from demask_shard.sglang_engine.folder import SglangCheckpoint, stage_folder
from demask_shard.sglang_engine.weights import SglangWeights
from tests.support.checkpoints import (
    DATA,
    EOS,
    MASK,
    copy_checkpoint,
    edit_weights,
    llama_checkpoint,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(folder):
    """The model, and the parts of its fingerprint that the weights and the config give."""
    checkpoint = Checkpoint(str(folder))
    loaded = load_model(checkpoint, MASK, EngineOptions(device="cpu"))
    return loaded.model, (checkpoint.config, loaded.digest)


def identity(folder):
    return load(folder)[1]


def rename_tensors(folder, rename):
    def edit(tensors):
        for name in list(tensors):
            tensors[rename(name)] = tensors.pop(name)

    edit_weights(folder, edit)


def described(folder, defaults=None, **options):
    checkpoint = Checkpoint(str(folder))
    config = ShardConfig(
        ShardOptions(mask_id=MASK, stop_id=(EOS,), **options), defaults=defaults or {}
    )
    model = describe(checkpoint, Vocabulary(checkpoint), config)
    return model.defaults, trained_block_length(checkpoint, model)


@pytest.mark.parametrize("name", ["sdar", "llada2_merged", "llada_moe", "llada"])
def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, caplog, name):
    model, found = load(
        copy_checkpoint(name, tmp_path, tie_word_embeddings=True, weight_tying=True)
    )
    original, expected = load(DATA / name)
    assert torch.equal(model.tables.head.weight.values, original.tables.head.weight.values)
    assert found == expected
    assert "The stored head is used" in caplog.text


def test_a_head_that_differs_in_one_late_value_is_used(tmp_path):
    def edit(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][-1, -1] = 7

    folder = llama_checkpoint(tmp_path)
    edit_weights(folder, edit)
    assert load(folder)[0].tables.head.weight.values[-1, -1] == 7


def test_a_tied_pair_stays_tied_under_either_name_or_both(tmp_path, caplog):
    folder = llama_checkpoint(tmp_path)
    expected = identity(folder)
    edit_weights(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    assert identity(folder) == expected
    edit_weights(folder, lambda tensors: tensors.pop(EMBEDDING))
    assert identity(folder) == expected
    assert "stored head" not in caplog.text


def test_a_second_head_is_refused(tmp_path):
    folder = copy_checkpoint("llada", tmp_path)
    edit_weights(folder, lambda tensors: tensors.update({HEAD: torch.zeros(512, 128)}))
    with pytest.raises(StartupError, match="not supported, such as lm_head"):
        load(folder)


def move_in_index(folder, name, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][name] = file
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("patch", ["a-patch.safetensors", "z-patch.safetensors"])
def test_the_index_chooses_among_files_that_hold_one_tensor(tmp_path, patch):
    folder = copy_checkpoint("llada2", tmp_path)
    head = load(folder)[0].tables.head.weight.values
    save_file({HEAD: torch.full_like(head, 3)}, folder / patch)
    move_in_index(folder, HEAD, patch)
    assert (load(folder)[0].tables.head.weight.values == 3).all()
    with pytest.raises(StartupError, match=f"each tensor once.*{patch}"):
        SglangWeights(SglangCheckpoint(str(folder)))


def test_an_index_adds_to_a_single_file_until_that_file_is_complete(tmp_path, caplog):
    folder = copy_checkpoint("sdar", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE_FILE).items()}
    weight_map = dict.fromkeys(tensors, SINGLE_FILE) | {HEAD: "old-head.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    head = tensors.pop(HEAD)
    save_file({HEAD: head}, folder / "old-head.safetensors")
    save_file(tensors, folder / SINGLE_FILE)
    assert identity(folder) == identity(DATA / "sdar")

    save_file(tensors | {HEAD: torch.full_like(head, 3)}, folder / SINGLE_FILE)
    assert (load(folder)[0].tables.head.weight.values == 3).all()
    assert "index is ignored" in caplog.text


@pytest.mark.parametrize("leftovers", ["index and shards", "index", "damaged index"])
def test_a_single_file_comes_before_an_older_index(tmp_path, caplog, leftovers):
    folder = copy_checkpoint("llada2", tmp_path)
    tensors = {}
    for shard in folder.glob("model-*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        if leftovers == "index":
            shard.unlink()
    if leftovers == "damaged index":
        (folder / INDEX).write_text("{")
    tensors[HEAD].fill_(3)
    save_file(tensors, folder / SINGLE_FILE)
    assert (load(folder)[0].tables.head.weight.values == 3).all()
    assert "index is ignored" in caplog.text

    staged = tmp_path / "staged"
    staged.mkdir()
    stage_folder(SglangCheckpoint(str(folder)), staged, with_weights=True)
    assert [path.name for path in staged.glob("model*")] == [SINGLE_FILE]


@pytest.mark.parametrize(
    ("name", "block_size", "length"),
    [
        ("SDAR-8B-Chat", None, 4),
        ("SDAR-8B-Chat", 32, 32),
        ("SDAR-8B-Chat-b32", None, 32),
        ("sdar_8b_chat_B16_sft", None, 16),
        ("SDAR-8B-Chat-b32", 8, 8),
        ("SDAR-8B-b4096", None, 4),
        ("models--JetLM--SDAR-8B-Chat-b64/snapshots/abc", None, 64),
    ],
)
def test_sdars_config_or_name_gives_its_block_length(tmp_path, name, block_size, length):
    folder = shutil.copytree(
        copy_checkpoint("sdar", tmp_path, block_size=block_size), tmp_path / name
    )
    (tmp_path / "current").symlink_to(folder)
    for path in (folder, tmp_path / "current"):
        defaults, trained = described(path)
        assert defaults.block_length == trained == length
    defaults, trained = described(folder, {"block_length": 2}, preset="sdar")
    assert (defaults.block_length, trained) == (2, length)


@pytest.mark.parametrize("block_size", [0, 4096, "32"])
def test_an_impossible_block_size_is_named(tmp_path, block_size):
    with pytest.raises(StartupError, match="block_size must be"):
        Checkpoint(str(copy_checkpoint("sdar", tmp_path, block_size=block_size)))


def test_full_attention_has_no_trained_block_length():
    assert described(DATA / "llada")[1] is None


def test_the_quality_preset_of_llada2_has_the_model_cards_threshold():
    assert described(DATA / "llada2", preset="llada2.0-quality")[0].threshold == 0.95
    assert described(DATA / "llada2")[0].threshold == 0.9


def test_an_adapter_is_never_passed_over_in_silence(tmp_path, caplog):
    folder = copy_checkpoint("sdar", tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    assert identity(folder) == identity(DATA / "sdar")
    assert "is not applied: merge it" in caplog.text
    for name in (SINGLE_FILE, "config.json"):
        (folder / name).unlink()
        with pytest.raises(StartupError, match=f"no {name}.*not applied: merge it"):
            load(folder)


def test_an_unmerged_adapter_among_the_weights_is_explained(tmp_path):
    folder = copy_checkpoint("sdar", tmp_path)
    name = "model.layers.0.self_attn.q_proj.lora_A.default.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: torch.zeros(4, 128)}))
    with pytest.raises(StartupError, match="not applied: merge it"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "model_type"), [("llada_moe", "lladamoe"), ("llada2", "llada21_moe")]
)
def test_the_dllm_trainers_model_types_load(tmp_path, name, model_type):
    assert identity(copy_checkpoint(name, tmp_path, model_type=model_type)) == identity(DATA / name)


@pytest.mark.parametrize("name", ["sdar", "llada2_merged"])
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layers.1.", "layers.1._checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_names_from_a_wrapped_model_load(tmp_path, name, rename):
    folder = copy_checkpoint(name, tmp_path)
    rename_tensors(folder, rename)
    assert identity(folder) == identity(DATA / name)


def test_a_tensor_under_two_prefixes_is_refused(tmp_path):
    folder = copy_checkpoint("sdar", tmp_path)
    edit_weights(folder, lambda tensors: tensors.update({f"module.{HEAD}": -tensors[HEAD]}))
    with pytest.raises(StartupError, match="twice"):
        load(folder)
