"""LLaDA-MoE: full attention, with softmax routing.

The routing weights are neither renormalised nor scaled.
"""

from collections.abc import Container
from dataclasses import replace

from demask_common.errors import StartupError
from demask_shard.models.config import ModelConfig, MoeConfig
from demask_shard.models.families import llada2
from demask_shard.models.families.llama_layout import layout_with
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.layout import FfnLayout, Layout, MoeLayout, Stored


def recognizes(config: ConfigReader) -> bool:
    """It is published under LLaDA's model type. The dllm trainer gives it one of its own."""
    model_type = config.get("model_type", str)
    if model_type == "llada":
        return "expert_intermediate_size" in config
    return model_type == "lladamoe"


def read_config(config: ConfigReader) -> ModelConfig:
    hidden_size = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    layers = config.count("num_hidden_layers")
    if "moe_layer_freq" not in config:
        raise StartupError("config.json has no moe_layer_freq")
    config.expect("moe_layer_freq", [1] * layers)
    config.expect("partial_rotary_factor", 1)
    config.expect("hidden_act", "silu")
    config.refuse(
        "shared_expert_intermediate_size",
        "moe_router_enable_expert_bias",
        "clip_qkv",
        "attention_bias",
    )
    return ModelConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", heads),
        head_dim=hidden_size // heads,
        rotary_dim=hidden_size // heads,
        rope_theta=config.get("rope_theta", float),
        norm_eps=config.get("rms_norm_eps", float, 1e-5),
        qk_norm=config.get("qk_layernorm", bool, False),
        ffn_size=0,
        max_positions=config.count("max_position_embeddings", 4096),
        tied_head=config.get("tie_word_embeddings", bool, False),
        moe=MoeConfig(
            num_experts=config.count("num_experts"),
            top_k=config.count("num_experts_per_tok"),
            expert_size=config.count("expert_intermediate_size"),
            sigmoid=False,
        ),
    )


def layout(config: ModelConfig, names: Container[str]) -> Layout:
    assert config.moe
    count = config.moe.num_experts
    width = config.moe.expert_size
    hidden_size = config.hidden_size

    def experts_under(prefix: str) -> MoeLayout:
        if f"{prefix}.w1" in names:  # fused by dInfer
            gate_up = Stored.whole(f"{prefix}.w1", count, 2 * width, hidden_size)
            down = Stored.whole(f"{prefix}.w2", count, hidden_size, width)
            experts = [
                FfnLayout(gate_up[e, :width], gate_up[e, width:], down[e]) for e in range(count)
            ]
        else:
            experts = [
                FfnLayout.under(f"{prefix}.experts.{e}", hidden_size, width) for e in range(count)
            ]
        return MoeLayout(Stored.whole(f"{prefix}.gate.weight", count, hidden_size), tuple(experts))

    return layout_with(config, experts_under)


FAMILY = replace(
    llada2.FAMILY,  # whose vocabulary it has
    name="llada_moe",
    recognizes=recognizes,
    read_config=read_config,
    layout=layout,
    loop="full_attention",
    block_length_key=None,
)
