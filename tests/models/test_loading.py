import json

import pytest
import torch

from demask_common.errors import StartupError
from demask_shard.engine.build import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.checkpoint import DEMO_MODEL, Checkpoint
from demask_shard.models.vocabulary import Vocabulary
from tests.support.checkpoints import CHECKPOINTS, DATA, MASK, copy_checkpoint, edit_weights
from tests.support.engines import largest_logit_error


def load(folder, **options):
    return load_model(Checkpoint(str(folder)), MASK, EngineOptions(device="cpu", **options))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_the_authors_code(name):
    assert largest_logit_error(name, "cpu") < 1e-3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"norm_head": True}, "norm_head"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"score_function": "softmax"}, "score_function"),
        ({"expert_capacity": 4}, "expert_capacity"),
        ({"use_bias": None}, r"use_bias = true \(its default\)"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"hidden_size": "64"}, "hidden_size must be of type int"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"n_group": 5}, "5 groups"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \[192, 64\].*\[100, 64\]"),
        ({"num_hidden_layers": 4}, "lacks .* model.layers.3"),
        ({"num_hidden_layers": 2}, "not supported, such as model.layers.2"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(StartupError, match=named):
        load(copy_checkpoint("llada2", tmp_path, **change))


def test_a_missing_weights_file_is_named(tmp_path):
    folder = copy_checkpoint("llada2", tmp_path)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartupError, match=r"model-00002-of-00002\.safetensors is missing"):
        load(folder)


def test_quantized_tensors_are_refused(tmp_path):
    folder = copy_checkpoint("llada2_merged", tmp_path)
    edit_weights(
        folder, lambda found: found.update({"lm_head.weight": found["lm_head.weight"].to(torch.float8_e4m3fn)})
    )
    with pytest.raises(StartupError, match=r"lm_head\.weight is stored as F8"):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(tmp_path, encoding):
    config = json.loads((DATA / "llada2" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding=encoding, newline="\r\n")
    assert Checkpoint(str(tmp_path)).config == Checkpoint(str(DATA / "llada2")).config


def test_random_weights_follow_the_recipe_and_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_bytes((DATA / "llada2" / "config.json").read_bytes())
    weights = load(tmp_path, load_format="random").weights
    layer = weights.layers[1]
    assert weights.embedding[:MASK].std() == pytest.approx(1, rel=0.05)
    assert weights.embedding[MASK].std() == pytest.approx(0.02, rel=0.3)
    for matrix in (weights.head[:MASK], layer.qkv, layer.mlp.router, layer.mlp.gate_up, layer.mlp.down):
        assert matrix.std() == pytest.approx(0.02, rel=0.1)
    assert not weights.head[MASK].any()
    assert not layer.mlp.bias.any()
    assert all((norm == 1).all() for norm in (layer.attention_norm, layer.qk_norm, weights.final_norm))
    assert not torch.equal(layer.mlp.down[0], layer.mlp.down[1])


def test_control_ids_come_from_the_checkpoint_unless_given():
    vocabulary = Vocabulary(Checkpoint(None))
    assert vocabulary.control_ids(None, ()) == (1, [0, 2])
    assert vocabulary.control_ids(7, (9,)) == (7, [9])


@pytest.mark.parametrize(
    ("mask_id", "stop_ids", "message"),
    [(None, (), "pass --mask-id and --stop-id"), (512, (510,), "mask id 512 is outside"), (5, (5,), "both")],
)
def test_control_ids_are_required_where_nothing_tells(mask_id, stop_ids, message):
    with pytest.raises(StartupError, match=message):
        Vocabulary(Checkpoint(str(DATA / "llada2"))).control_ids(mask_id, stop_ids)


def test_the_demo_model_stays_small():
    assert sum(path.stat().st_size for path in DEMO_MODEL.iterdir()) <= 6_000_000
