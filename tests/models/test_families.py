"""What the configs and files of single families may and may not say."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from demask_common.errors import StartupError
from demask_shard.decoding.presets import PRESETS
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.server.description import describe
from demask_shard.server.options import ShardConfig, ShardOptions
from tests.support.checkpoints import DATA, MASK, copy_checkpoint, random_prompt
from tests.support.engines import make_engine, request, run
from tests.support.traces import OWN_FAMILIES

YARN = json.loads((DATA / "nemotron" / "config.json").read_text())["rope_parameters"]


def description_of(folder, defaults=None, **options):
    checkpoint = Checkpoint(str(folder))
    options = ShardOptions(mask_id=checkpoint.family.mask and MASK, stop_id=(1,), **options)
    return describe(
        checkpoint, Vocabulary(checkpoint), ShardConfig(options, defaults=defaults or {})
    )


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("nemotron", {"dlm_paradigm": "block_diff"}, "dlm_paradigm"),
        ("nemotron", {"sliding_window": 64}, "sliding_window"),
        ("nemotron", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("nemotron", {"rope_parameters": YARN | {"mscale_all_dim": None}}, "mscale_all_dim"),
        ("nemotron", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("sdar_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("sdar_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window"),
        ("fast_dllm", {"bd_size": 2000}, "bd_size must be at most 1024"),
        ("llada2_2", {"expert_capacity": 17}, "expert_capacity must be from 4 to 16"),
        ("llada2_2", {"split_token_id": None}, "has no split_token_id"),
        ("llada2_2", {"split_token_id": 512}, "two ids of the vocabulary"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, family, change, named):
    with pytest.raises(StartupError, match=named):
        Checkpoint(str(copy_checkpoint(family, tmp_path, **change)))


def test_llada2_2_without_its_edit_tokens_has_no_indel_rule(tmp_path):
    folder = copy_checkpoint("llada2_2", tmp_path, delete_token_id=None, split_token_id=None)
    model = description_of(folder)
    assert "indel" not in [rule.name for rule in model.rules]
    assert model.defaults.rule == "joint"


def test_an_fp8_checkpoint_is_described_as_such(tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = copy_checkpoint("sdar_moe", tmp_path, quantization_config=quantization)
    assert description_of(folder).quantization == "fp8"


def test_gemmas_defaults_come_from_its_generation_config(tmp_path):
    folder = copy_checkpoint("gemma", tmp_path)
    file = folder / "generation_config.json"
    file.write_text(json.dumps({"t_max": 1.5, "sampler_config": {"entropy_bound": 2}}))
    defaults = description_of(folder).defaults
    assert (defaults.t_max, defaults.t_min, defaults.entropy_bound) == (1.5, 0.4, 2)
    file.write_text(json.dumps({"max_denoising_steps": 0}))
    with pytest.raises(StartupError, match=r"generation_config\.json: max_denoising_steps"):
        description_of(folder)


@pytest.mark.parametrize(
    "choice", [{"preset": "nemotron-speculative"}, {"defaults": {"loop": "speculative"}}]
)
def test_a_preset_or_a_flag_makes_another_loop_the_default(choice):
    model = description_of(DATA / "nemotron", **choice)
    assert (model.loop, model.defaults.threshold, list(model.rules)) == ("speculative", 0, [])
    assert "draft_adapter" in model.settings


@pytest.mark.parametrize(
    "preset", [each for each in PRESETS if each.family in OWN_FAMILIES], ids=lambda each: each.name
)
def test_each_preset_gives_an_answer(preset):
    defaults = description_of(DATA / preset.family, preset=preset.name).defaults
    settings = {field.name: value for field, value in defaults.ListFields()}
    [token_ids] = run(make_engine(preset.family), [request(random_prompt(28), 4, **settings)])
    assert len(token_ids) == 4


def test_the_draft_adapter_may_be_absent_but_not_damaged(tmp_path):
    folder = copy_checkpoint("nemotron", tmp_path)
    file = folder / "linear_spec_lora" / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors[min(tensors)]
    save_file(tensors, file)
    with pytest.raises(StartupError, match=r"draft adapter needs .*layers\.0.*lora_A"):
        make_engine(folder)
    shutil.rmtree(file.parent)
    assert make_engine(folder).model.attentions[0].output.adapter is None
