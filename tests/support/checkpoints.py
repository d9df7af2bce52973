import json
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
PUBLISHED = ROOT.parent / "shared" / "published"
MASK, EOS = 511, 510
CHECKPOINTS = ["llada2", "llada2_merged", "llada", "llada_moe", "llada_moe_fused", "sdar"]
CHECKPOINTS += ["llada2_2", "nemotron", "dream", "sdar_moe", "fast_dllm"]

needs_published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the models' published files are not at hand"
)


def reference_flags(name, **flags):
    if name == "gemma":  # It has no mask, and its files name its stop ids.
        return {"model": str(DATA / name), **flags}
    return {"model": str(DATA / name), "mask_id": MASK, "stop_id": (EOS,), **flags}


def original_of(name):
    return name.removesuffix("_merged").removesuffix("_fused")


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(500), k=length)


def copy_checkpoint(name, parent, **config_changes):
    folder = Path(shutil.copytree(DATA / name, parent / name))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def edit_weights(folder, edit):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def poisoned_checkpoint(parent, token_id):
    """A llada2 checkpoint that computes NaN for any prompt that holds the token."""
    folder = copy_checkpoint("llada2_merged", parent)
    edit_weights(
        folder,
        lambda tensors: tensors["model.word_embeddings.weight"][token_id].fill_(float("nan")),
    )
    return folder


def llama_checkpoint(parent, **config_changes):
    """The tiny sdar without its query and key norms, and with a tied head."""
    folder = copy_checkpoint(
        "sdar",
        parent,
        model_type="llama",
        tie_word_embeddings=True,
        auto_map=None,
        **config_changes,
    )

    def edit(tensors):
        tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")
        for name in [name for name in tensors if name.endswith(("q_norm.weight", "k_norm.weight"))]:
            del tensors[name]

    edit_weights(folder, edit)
    return folder
