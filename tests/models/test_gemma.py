"""DiffusionGemma's layers, against stored logits and against transformers itself."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from demask_common.errors import StartupError
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.running.packing import pack
from demask_shard.step.pages import PAGE_SIZE, pages_for
from demask_shard.step.segments import Pass
from tests.support.checkpoints import DATA, copy_checkpoint, random_prompt
from tests.support.engines import on_device, segment

CONFIG = json.loads((DATA / "gemma" / "config.json").read_text())
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def load(folder, device="cpu"):
    options = EngineOptions(device=device, dtype="float32")
    return load_model(Checkpoint(str(folder)), None, options).model


def canvas_logits(model, final_ids, canvas_ids, conditioning=None):
    """From one forward that encodes the final tokens and decodes the canvas."""
    start, length = len(final_ids), len(canvas_ids)
    pages = range(pages_for(start + length))
    cache = model.new_cache(len(pages) * PAGE_SIZE, keeps_embeddings=True)
    cache.kept.fill_(torch.nan)
    canvas = segment(start, canvas_ids, pages, length, origin=start, kind=Pass.CANVAS)
    if conditioning is not None:
        cache.kept[start : start + length] = conditioning / model.config.hidden_size**0.5
        canvas.smoothing = np.ones(length, np.float32)
    inputs = on_device(pack([segment(0, final_ids, pages), canvas]), model.backend.device)
    states = model.forward(inputs, cache)[start:]
    logits = model.backend.kernels.linear_float32(states, model.tables.head.weight).cpu()
    return model.config.logit_cap * (logits / model.config.logit_cap).tanh()


@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_the_stored_ones_with_and_without_self_conditioning(device):
    model = load(DATA / "gemma", device)
    stored = load_file(DATA / "gemma" / "logits.safetensors")
    keys = [key.split(".")[1:] for key in stored if key.startswith("logits")]
    assert len(keys) == 12
    for prompt, canvas, step in keys:
        final_ids = stored[f"prompt.{prompt}"].tolist()
        if canvas == "1":
            final_ids += stored[f"committed.{prompt}"].tolist()
        conditioning = stored[f"conditioning.{prompt}.{canvas}"] if step == "1" else None
        canvas_ids = stored[f"input_ids.{prompt}.{canvas}.{step}"].tolist()
        logits = canvas_logits(model, final_ids, canvas_ids, conditioning)
        assert (logits - stored[f"logits.{prompt}.{canvas}.{step}"]).abs().max() < 2e-3


@pytest.mark.slow
def test_a_model_of_other_sizes_that_transformers_saves_gives_its_logits(tmp_path):
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    sizes = {
        "hidden_size": 48, "intermediate_size": 40, "moe_intermediate_size": 24,
        "num_experts": 6, "top_k_experts": 2, "num_attention_heads": 6, "num_key_value_heads": 3,
        "head_dim": 16, "num_global_key_value_heads": 1, "global_head_dim": 40,
        "sliding_window": 7, "num_hidden_layers": 3, "final_logit_softcapping": 30.0,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    }  # fmt: skip
    config = CONFIG | {"canvas_length": 10, "text_config": CONFIG["text_config"] | sizes}
    torch.manual_seed(0)
    theirs = DiffusionGemmaForBlockDiffusion(DiffusionGemmaConfig.from_dict(config)).float().eval()
    with torch.no_grad():
        for name, tensor in theirs.state_dict().items():
            if tensor.is_floating_point() and "vision" not in name:
                tensor.normal_(1 if tensor.ndim == 1 else 0, 0.2)
    theirs.save_pretrained(tmp_path)
    assert "per_layer_config" in (tmp_path / "config.json").read_text()

    ours = load(tmp_path)
    prompt, canvas = random_prompt(45), random_prompt(10)
    inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([canvas])}
    with torch.no_grad():
        first = theirs(**inputs).logits
        second = theirs(**inputs, self_conditioning_logits=first).logits
    expected_embeddings = first[0].softmax(-1) @ ours.tables.embedding * 48**0.5
    assert (canvas_logits(ours, prompt, canvas) - first[0]).abs().max() < 2e-3
    assert (canvas_logits(ours, prompt, canvas, expected_embeddings) - second[0]).abs().max() < 2e-3
    assert (first - second).abs().max() > 0.1


def with_rope(layer_type, **changes):
    rope = CONFIG["text_config"]["rope_parameters"]
    return {"rope_parameters": rope | {layer_type: rope[layer_type] | changes}}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"attention_bias": True}, "text_config.attention_bias"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"hidden_activation": "gelu"}, "hidden_activation"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"layer_types": ["sliding_attention"] * 5}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"global_head_dim": None}, "has no text_config.global_head_dim"),
        ({"per_layer_config": {"02": {"head_dim": 64}}}, "per_layer_config must give all"),
        ({"per_layer_config": {"02": {"sliding_window": 4}}}, "per_layer_config.02"),
        (with_rope("full_attention", factor=2), "full_attention.factor"),
        (with_rope("sliding_attention", rope_type="yarn"), "sliding_attention.rope_type"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, change, named):
    folder = copy_checkpoint("gemma", tmp_path, text_config=CONFIG["text_config"] | change)
    with pytest.raises(StartupError, match=named):
        Checkpoint(str(folder))
