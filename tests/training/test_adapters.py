"""--adapter, against PEFT's own merge."""

import json

import pytest
import torch
from safetensors.torch import save_file

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import load_model, open_checkpoint
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading import chunks
from tests.support.checkpoints import DATA, MASK, copy_checkpoint, llama_checkpoint
from tests.support.updates import save_adapter

QUERY = "model.layers.0.self_attn.q_proj"
CONFIGS = {
    "all linear layers": {"target_modules": "all-linear"},
    "scales of their own": {
        "target_modules": ["q_proj", "down_proj"],
        "use_rslora": True,
        "rank_pattern": {"down_proj": 2},
        "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
    },
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "modules trained whole": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
}


def load(folder, **options):
    options = EngineOptions(model=str(folder), device="cpu", **options)
    return load_model(open_checkpoint(options), MASK, options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_merged_adapter_equals_pefts(tmp_path, monkeypatch, name, dtype):
    import peft
    import transformers

    monkeypatch.setattr(chunks, "CHUNK_VALUES", 1000)  # Matrices are merged in several parts.
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))
    model.save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **CONFIGS[name]))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")

    ours = load(tmp_path / "base", dtype=dtype, adapter=str(tmp_path / "adapter"))
    theirs = load(tmp_path / "merged", dtype=dtype)
    assert ours.digest != load(tmp_path / "base", dtype=dtype).digest
    copies = [each.model.weight_copies(each.layout) for each in (ours, theirs)]
    # PEFT rounds an embedding's addition to bfloat16 before the sum, and we round only the sum.
    rounds_twice = (name, dtype) == ("embedding and head", "bfloat16")
    bounds = {"rtol": 2**-7, "atol": 2**-10} if rounds_twice else {}
    for got, expected in zip(*copies, strict=True):
        torch.testing.assert_close(got.destination.values, expected.destination.values, **bounds)


@pytest.mark.parametrize(
    ("shapes", "config", "complaint"),
    [
        ({QUERY: (3, 5)}, {}, "whose product is not"),
        ({"model.layers.9.mlp.up_proj": (3, 5)}, {}, "which the checkpoint lacks"),
        ({QUERY: (3, 5)}, {"use_dora": True}, "use_dora = true is not supported"),
        ({QUERY: (3, 5)}, {"peft_type": "IA3"}, "peft_type"),
        ({QUERY: (3, 5)}, {"init_lora_weights": "pissa_niter_4"}, "changes the base model too"),
        ({}, {}, "holds no tensor"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, shapes, config, complaint):
    adapter = save_adapter(tmp_path / "adapter", shapes, **config)
    with pytest.raises(StartupError, match=complaint):
        load(DATA / "sdar", adapter=str(adapter))


@pytest.mark.parametrize("module", ["model.embed_tokens", "lm_head"])
@pytest.mark.parametrize("is_trained_whole", [False, True])
def test_one_of_a_tied_pair_is_never_changed_with_the_other(tmp_path, module, is_trained_whole):
    folder = llama_checkpoint(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    shape = (config["vocab_size"], config["hidden_size"])
    adapter = save_adapter(tmp_path / "adapter", {module: shape})
    if is_trained_whole:
        whole = {f"base_model.model.{module}.weight": torch.ones(shape)}
        save_file(whole, adapter / "adapter_model.safetensors")
    if (module, is_trained_whole) == ("lm_head", True):
        assert not load(folder, adapter=str(adapter)).model.config.tied_head
        return
    with pytest.raises(StartupError, match="ties its head"):
        load(folder, adapter=str(adapter))


def test_a_folder_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        load(DATA / "sdar", adapter=str(copy_checkpoint("sdar", tmp_path)))
