"""Rotary scaling, against transformers."""

import pytest
import torch

from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import DATA, MASK, copy_checkpoint, llama_checkpoint, random_prompt
from tests.support.engines import logits_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SCALINGS = {
    "linear": {"type": "linear", "factor": 3.0},
    "llama3": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    "yarn": YARN,
    "yarn from the model's length": {"rope_type": "yarn", "factor": 2.0},
    "yarn with its own ramp": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
    "yarn with mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn with attention_factor": YARN | {"attention_factor": 0.9},
}  # fmt: skip
PROMPT = random_prompt(96)


def load(folder, mask_id=MASK):
    return load_model(Checkpoint(str(folder)), mask_id, EngineOptions(device="cpu")).model


@pytest.mark.parametrize("name", SCALINGS)
def test_logits_equal_transformers_as_written_and_as_it_saves_them(name, tmp_path):
    from transformers import LlamaForCausalLM

    folder = llama_checkpoint(tmp_path, rope_scaling=SCALINGS[name])
    theirs = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([PROMPT])).logits[0]
    theirs.save_pretrained(tmp_path / "saved")
    for each in (folder, tmp_path / "saved"):
        assert (logits_of(load(each, None), PROMPT, 1) - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    "family", ["llada", "llada_moe", "llada2", "llada2_2", "sdar", "sdar_moe", "dream", "fast_dllm"]
)
def test_under_linear_scaling_every_family_turns_as_it_does_at_half_the_position(family, tmp_path):
    scaling = {"rope_type": "linear", "factor": 2}
    scaled = load(copy_checkpoint(family, tmp_path, rope_scaling=scaling))
    table, plain = (model.attentions[0]._tables.rotary for model in (scaled, load(DATA / family)))
    assert torch.equal(table[:200:2], plain[:100])
