"""SDAR-30B-A3B: SDAR's attention, with LLaDA-MoE's experts."""

from dataclasses import replace

from demask_shard.models.config import ModelConfig, MoeConfig
from demask_shard.models.families import llada_moe, llama, sdar
from demask_shard.models.loading.config_reader import ConfigReader


def read_config(config: ConfigReader) -> ModelConfig:
    config.expect("decoder_sparse_step", 1)
    config.refuse("mlp_only_layers")
    moe = MoeConfig(
        num_experts=config.count("num_experts"),
        top_k=config.count("num_experts_per_tok"),
        expert_size=config.count("moe_intermediate_size"),
        sigmoid=False,
        normalize=config.get("norm_topk_prob", bool, False),
    )
    # No layer is dense, so the config need not give a width for one.
    model = llama.read_config(config, max_positions=32768, qk_norm=True, ffn_size=1)
    return replace(model, ffn_size=0, moe=moe)


FAMILY = replace(
    sdar.FAMILY,
    name="sdar_moe",
    recognizes=lambda config: config.get("model_type", str) == "sdar_moe",
    read_config=read_config,
    layout=llada_moe.layout,
)
