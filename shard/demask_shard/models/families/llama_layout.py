"""The tensor names of Llama, which several families share."""

from collections.abc import Callable, Container

from demask_shard.models.config import ModelConfig
from demask_shard.models.loading.layout import (
    AttentionLayout,
    FfnLayout,
    LayerLayout,
    Layout,
    MoeLayout,
    Stored,
)


def dense_layout(config: ModelConfig, names: Container[str]) -> Layout:
    return layout_with(
        config, lambda prefix: FfnLayout.under(prefix, config.hidden_size, config.ffn_size)
    )


def layout_with(config: ModelConfig, mlp_under: Callable[[str], FfnLayout | MoeLayout]) -> Layout:
    layers = [
        LayerLayout(
            Stored.whole(f"model.layers.{layer}.input_layernorm.weight", config.hidden_size),
            attention_under(f"model.layers.{layer}.self_attn", config),
            Stored.whole(
                f"model.layers.{layer}.post_attention_layernorm.weight", config.hidden_size
            ),
            mlp_under(f"model.layers.{layer}.mlp"),
        )
        for layer in range(config.num_layers)
    ]
    return Layout.around(
        layers, config, "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
    )


def attention_under(prefix: str, config: ModelConfig, output: str = "o_proj") -> AttentionLayout:
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    query_norm, key_norm = (
        Stored.whole(f"{prefix}.{name}_norm.weight", config.head_dim) for name in "qk"
    )
    return AttentionLayout(
        Stored.whole(f"{prefix}.q_proj.weight", queries, config.hidden_size),
        Stored.whole(f"{prefix}.k_proj.weight", keys, config.hidden_size),
        Stored.whole(f"{prefix}.v_proj.weight", keys, config.hidden_size),
        Stored.whole(f"{prefix}.{output}.weight", config.hidden_size, queries),
        (query_norm, key_norm) if config.qk_norm else None,
    )
