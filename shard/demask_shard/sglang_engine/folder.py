"""Checkpoints as SGLang wants them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from demask_common.errors import StartupError
from demask_shard.models.config import ModelConfig
from demask_shard.models.families import llada2, llama, sdar
from demask_shard.models.families.family import Family
from demask_shard.models.loading.checkpoint import INDEX, Checkpoint
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.quantization import MODELOPT_FILE


class Kind(NamedTuple):
    architecture: str
    family: Family  # whose control tokens and presets it has


KINDS = {  # by model_type
    "llada2_moe": Kind("LLaDA2MoeModelLM", llada2.FAMILY),
    "llada2_moe_veomni": Kind("LLaDA2MoeModelLM", llada2.FAMILY),
    "llada21_moe": Kind("LLaDA2MoeModelLM", llada2.FAMILY),
    "sdar": Kind("SDARForCausalLM", sdar.FAMILY),
    "sdar_moe": Kind("SDARMoeForCausalLM", sdar.FAMILY),
}
OUTLINE = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
CONFIG_CLASS = """from transformers import PretrainedConfig


class Config(PretrainedConfig):
    model_type = {model_type!r}
"""


class SglangCheckpoint(Checkpoint):
    """It may use features that only SGLang has.

    Then `native` is false, and `config` is a mere outline.
    """

    native = False

    def _recognize(self, reader: ConfigReader) -> None:
        model_type = reader.get("model_type", str)
        if model_type not in KINDS:
            raise StartupError(
                f"--engine sglang runs the model types {', '.join(KINDS)}, not {model_type!r}"
            )
        with suppress(StartupError):
            super()._recognize(reader)
            # The native reading of a config is passed on only where SGLang is known to agree.
            self.native = self.family is KINDS[model_type].family and not self.config.rope_scaling
        if self.native:
            return
        self.family = KINDS[model_type].family
        outline = {key: reader.count(key) for key in OUTLINE}
        outline |= {"intermediate_size": 1, "head_dim": 2}
        self.config = llama.read_config(ConfigReader(outline))

    def _read_quantization(self, reader: ConfigReader) -> None:
        """No quantized checkpoint is native, because SGLang may round FP8's activations too."""
        reader.refuse("quantization_config")
        if self.has(MODELOPT_FILE):
            raise StartupError(f"{self.name} is quantized ({MODELOPT_FILE})")


def stage_folder(checkpoint: Checkpoint, folder: Path, with_weights: bool) -> None:
    """Fills a folder that SGLang can trust.

    SGLang needs a config class, and the only code in the folder is ours.
    """
    values = checkpoint.read_json("config.json")
    kind = KINDS[values["model_type"]]
    if getattr(checkpoint, "native", True):
        values |= _spelled_out(checkpoint.config)
    values |= {
        "architectures": [kind.architecture],
        "auto_map": {"AutoConfig": "demask_config.Config"},
    }
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "demask_config.py").write_text(CONFIG_CLASS.format(model_type=values["model_type"]))
    if with_weights:
        paths = checkpoint.weight_files()
        if checkpoint.uses_index():
            paths.append(checkpoint.folder / INDEX)
        if checkpoint.has(MODELOPT_FILE):
            paths.append(checkpoint.folder / MODELOPT_FILE)
        for path in paths:
            (folder / path.name).symlink_to(path.resolve())


def _spelled_out(config: ModelConfig) -> dict[str, Any]:
    """What the checkpoint's own config class would have filled in."""
    values = {
        "hidden_act": "silu",
        "head_dim": config.head_dim,
        "num_key_value_heads": config.num_kv_heads,
        "max_position_embeddings": config.max_positions,
        "rope_theta": config.rope_theta,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tied_head,
    }
    moe = config.moe
    if moe is None:
        return values
    return values | {
        "partial_rotary_factor": config.rotary_dim / config.head_dim,
        "rotary_dim": config.rotary_dim,
        "use_qk_norm": config.qk_norm,
        "use_qkv_bias": False,
        "embedding_dropout": 0.0,
        "first_k_dense_replace": moe.first_layer,
        "num_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "num_shared_experts": moe.num_shared,
        "n_group": moe.groups,
        "topk_group": moe.top_groups,
        "norm_topk_prob": moe.normalize,
        "routed_scaling_factor": moe.scale,
        "score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "router_dtype": "fp32",
    }
