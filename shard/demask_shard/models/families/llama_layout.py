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


def dense_layout(
    config: ModelConfig, names: Container[str], root: str = "model", head: str = "lm_head"
) -> Layout:
    def mlp_under(prefix: str) -> FfnLayout:
        return FfnLayout.under(prefix, config.hidden_size, config.ffn_size)

    return layout_with(config, mlp_under, root, head)


def layout_with(
    config: ModelConfig,
    mlp_under: Callable[[str], FfnLayout | MoeLayout],
    root: str = "model",
    head: str = "lm_head",
) -> Layout:
    hidden_size = config.hidden_size
    prefixes = [f"{root}.layers.{layer}" for layer in range(config.num_layers)]
    layers = [
        LayerLayout(
            attention_norm=Stored.whole(f"{prefix}.input_layernorm.weight", hidden_size),
            attention=attention_under(f"{prefix}.self_attn", config),
            mlp_norm=Stored.whole(f"{prefix}.post_attention_layernorm.weight", hidden_size),
            mlp=mlp_under(f"{prefix}.mlp"),
        )
        for prefix in prefixes
    ]
    return Layout.around(
        layers,
        config,
        embedding=f"{root}.embed_tokens.weight",
        norm=f"{root}.norm.weight",
        head=f"{head}.weight",
    )


def attention_under(prefix: str, config: ModelConfig, output: str = "o_proj") -> AttentionLayout:
    queries = config.num_heads * config.head_dim
    keys = config.num_kv_heads * config.head_dim
    query_norm = Stored.whole(f"{prefix}.q_norm.weight", config.head_dim)
    key_norm = Stored.whole(f"{prefix}.k_norm.weight", config.head_dim)
    biases = (
        Stored.whole(f"{prefix}.q_proj.bias", queries),
        Stored.whole(f"{prefix}.k_proj.bias", keys),
        Stored.whole(f"{prefix}.v_proj.bias", keys),
    )
    return AttentionLayout(
        query=Stored.whole(f"{prefix}.q_proj.weight", queries, config.hidden_size),
        key=Stored.whole(f"{prefix}.k_proj.weight", keys, config.hidden_size),
        value=Stored.whole(f"{prefix}.v_proj.weight", keys, config.hidden_size),
        output=Stored.whole(f"{prefix}.{output}.weight", config.hidden_size, queries),
        qk_norm=(query_norm, key_norm) if config.qk_norm else None,
        qkv_bias=biases if config.qkv_bias else None,
    )
