import json
import shutil

import pytest
import torch

from demask_common.errors import StartupError
from demask_shard.decoding.presets import choose_preset
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import DEMO_MODEL, Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from tests.support.checkpoints import CHECKPOINTS, DATA, MASK, copy_checkpoint, edit_weights
from tests.support.engines import largest_logit_error


def load(folder, **options):
    return load_model(Checkpoint(str(folder)), MASK, EngineOptions(device="cpu", **options)).model


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_the_authors_code(name):
    assert largest_logit_error(name, "cpu") < 1e-3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "has no rope_scaling.factor"),
        ({"rope_scaling": {"factor": 2}}, "has no rope_scaling.rope_type"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters"),
        (
            {"rope_parameters": {"type": "dynamic", "factor": 2}},
            "rope_parameters of type 'dynamic'",
        ),
        ({"rope_theta": 0}, "rope_theta must be positive"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"norm_head": True}, "norm_head"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"score_function": "softmax"}, "score_function"),
        ({"expert_capacity": 3, "block_size": 32}, "expert_capacity must be from 4 to 16"),
        ({"expert_capacity": 4}, "has no block_size"),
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
        folder,
        lambda found: found.update(
            {"lm_head.weight": found["lm_head.weight"].to(torch.float8_e4m3fn)}
        ),
    )
    with pytest.raises(StartupError, match=r"lm_head\.weight is stored as F8"):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(tmp_path, encoding):
    config = json.loads((DATA / "llada2" / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config, indent=1), encoding=encoding, newline="\r\n"
    )
    assert Checkpoint(str(tmp_path)).config == Checkpoint(str(DATA / "llada2")).config


def test_random_weights_follow_the_recipe_and_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_bytes((DATA / "llada2" / "config.json").read_bytes())
    model = load(tmp_path, load_format="random")
    tables, layer = model.tables, model.layers[1]
    assert tables.embedding[:MASK].std() == pytest.approx(1, rel=0.05)
    assert tables.embedding[MASK].std() == pytest.approx(0.02, rel=0.3)
    head = tables.head.weight.select(slice(MASK))
    for weight in (
        head,
        layer.attention.qkv.weight,
        layer.mlp.router,
        layer.mlp.gate_up,
        layer.mlp.down,
    ):
        assert weight.values.std() == pytest.approx(0.02, rel=0.1)
    assert not tables.head.weight.values[MASK].any()
    assert not layer.mlp.bias.any()
    assert all(
        (norm == 1).all()
        for norm in (layer.attention_norm, layer.attention.head_norms, model.final_norm)
    )
    assert not torch.equal(layer.mlp.down.values[0], layer.mlp.down.values[1])


def test_control_ids_come_from_the_checkpoint_unless_given():
    vocabulary = Vocabulary(Checkpoint(None))
    assert vocabulary.control_ids(None, ()) == (1, [0, 2])
    assert vocabulary.control_ids(7, (9,)) == (7, [9])


@pytest.mark.parametrize(
    ("mask_id", "stop_ids", "message"),
    [
        (None, (), "pass --mask-id and --stop-id"),
        (512, (510,), "mask id 512 is outside"),
        (5, (5,), "both"),
    ],
)
def test_control_ids_are_required_where_nothing_tells(mask_id, stop_ids, message):
    with pytest.raises(StartupError, match=message):
        Vocabulary(Checkpoint(str(DATA / "llada2"))).control_ids(mask_id, stop_ids)


def test_the_demo_model_stays_small():
    assert sum(path.stat().st_size for path in DEMO_MODEL.iterdir()) <= 6_000_000


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (
            "chat_template.jinja",
            "{% for m in messages %}{{ m.content ",
            "chat template .* is not valid",
        ),
        (
            "tokenizer_config.json",
            '{"added_tokens_decoder": {"x": {}}}',
            "cannot load the tokenizer",
        ),
        ("tokenizer.json", '{"version": "1.0", "mod', "cannot load the tokenizer"),
    ],
)
def test_broken_tokenizer_files_are_named(tmp_path, file, content, message):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model")
    (folder / file).write_text(content)
    with pytest.raises(StartupError, match=message):
        Vocabulary(Checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llada", "block_type", None),
        ("llada", "activation_type", "gelu"),
        ("llada", "layer_norm_type", None),
        ("llada", "rope", False),
        ("llada", "block_group_size", 2),
        *(
            ("llada", key, True)
            for key in ("alibi", "include_qkv_bias", "input_emb_norm", "scale_logits")
        ),
        ("llada_moe", "moe_layer_freq", [0, 1]),
        ("llada_moe", "shared_expert_intermediate_size", 64),
        ("llada_moe", "moe_router_enable_expert_bias", True),
        ("llada_moe", "clip_qkv", 8),
        ("llada_moe", "partial_rotary_factor", 0.5),
        ("sdar", "attention_bias", True),
        ("sdar", "use_sliding_window", True),
    ],
)
def test_each_family_refuses_by_name_what_it_does_not_implement(tmp_path, name, key, value):
    with pytest.raises(StartupError, match=f"{key} = .* not supported"):
        Checkpoint(str(copy_checkpoint(name, tmp_path, **{key: value})))


@pytest.mark.parametrize(
    ("family", "model", "preset"),
    [
        ("llada2", "inclusionAI/LLaDA2.0-mini", "llada2.0"),
        ("llada2", "inclusionAI/LLaDA2.1-flash", "llada2.1-quality"),
        ("llada2", "DMax-Math-16B", "dmax-math"),
        ("llada2", "DMax-Coder-16B", "dmax-coder"),
        ("llada2", "DMax-16B", "dmax"),
        ("llada2", "dmax/LLaDA2.0-mini", "llada2.0"),
        ("llada2", "madmax-llada2-1b", "llada2.0"),
        ("llada2", "my-fine-tune", "llada2.0"),
        ("llada_moe", "LLaDA-MoE-7B-A1B-Instruct", "llada-moe"),
    ],
)
def test_the_models_name_picks_its_preset(family, model, preset):
    assert choose_preset(None, family, model).name == preset


def test_a_named_preset_wins_but_must_be_of_the_family():
    assert choose_preset("llada2.1-speed", "llada2", "DMax").settings.threshold == 0.5
    with pytest.raises(StartupError, match="must be one of sdar"):
        choose_preset("dmax", "sdar", "any")


def test_a_linked_folder_keeps_the_name_that_picks_its_preset(tmp_path):
    (tmp_path / "LLaDA2.1-mini").symlink_to(DATA / "llada2")
    assert Checkpoint(str(tmp_path / "LLaDA2.1-mini")).name == "LLaDA2.1-mini"
