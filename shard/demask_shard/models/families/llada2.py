"""LLaDA2.0, LLaDA2.1 and DMax.

They are block-causal, with sigmoid routing over groups of experts and a shared expert.
"""

from collections.abc import Container

from demask_shard.models.config import ModelConfig, MoeConfig
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.layout import (
    AttentionLayout,
    FfnLayout,
    LayerLayout,
    Layout,
    MoeLayout,
    Stored,
)

# As published, as dFactory saves it, and as the dllm trainer saves LLaDA2.1.
MODEL_TYPES = ("llada2_moe", "llada2_moe_veomni", "llada21_moe")


def recognizes(config: ConfigReader, with_pool: bool = False) -> bool:
    """LLaDA2.2 has the same model type, and differs by its pool of experts."""
    if config.get("model_type", str) not in MODEL_TYPES:
        return False
    has_pool = config.count("expert_capacity", 0, least=0) > 0
    return has_pool == with_pool


def read_config(config: ConfigReader, grouped: bool = True) -> ModelConfig:
    """Without `grouped`, the config's groups of experts are ignored."""
    config.refuse("use_sliding_window", "norm_head", "use_qkv_bias")
    config.expect("use_bias", False, default=True)
    config.expect("norm_topk_prob", True)
    config.expect("score_function", "sigmoid")
    config.expect("hidden_act", "silu")
    hidden_size = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", hidden_size // heads)
    top_k = config.count("num_experts_per_tok", 2)
    return ModelConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        num_layers=config.count("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads"),
        head_dim=head_dim,
        rotary_dim=int(head_dim * config.get("partial_rotary_factor", float, 0.5)),
        rope_theta=config.get("rope_theta", float, 10000.0),
        norm_eps=config.get("rms_norm_eps", float, 1e-5),
        qk_norm=config.get("use_qk_norm", bool, True),
        ffn_size=config.count("intermediate_size"),
        max_positions=config.count("max_position_embeddings", 16384),
        tied_head=config.get("tie_word_embeddings", bool, False),
        moe=MoeConfig(
            num_experts=config.count("num_experts", 16),
            top_k=top_k,
            expert_size=config.count("moe_intermediate_size"),
            sigmoid=True,
            first_layer=config.count("first_k_dense_replace", 0, least=0),
            num_shared=config.count("num_shared_experts", 0, least=0),
            groups=config.count("n_group", 8) if grouped else 1,
            top_groups=config.count("topk_group", 4) if grouped else 1,
            normalize=top_k > 1,
            scale=config.get("routed_scaling_factor", float, 2.5),
        ),
    )


def layout(config: ModelConfig, names: Container[str]) -> Layout:
    hidden_size = config.hidden_size
    layers = []
    for layer in range(config.num_layers):
        prefix = f"model.layers.{layer}"
        moe = config.moe_of(layer)
        mlp: FfnLayout | MoeLayout
        if moe:
            mlp = _experts(f"{prefix}.mlp", hidden_size, moe, names)
        else:
            mlp = FfnLayout.under(f"{prefix}.mlp", hidden_size, config.ffn_size)
        layers.append(
            LayerLayout(
                attention_norm=Stored.whole(f"{prefix}.input_layernorm.weight", hidden_size),
                attention=_attention(f"{prefix}.attention", config),
                mlp_norm=Stored.whole(f"{prefix}.post_attention_layernorm.weight", hidden_size),
                mlp=mlp,
            )
        )
    return Layout.around(
        layers,
        config,
        embedding="model.word_embeddings.weight",
        norm="model.norm.weight",
        head="lm_head.weight",
    )


def _attention(prefix: str, config: ModelConfig) -> AttentionLayout:
    queries = config.num_heads * config.head_dim
    keys = config.num_kv_heads * config.head_dim
    fused = Stored.whole(f"{prefix}.query_key_value.weight", queries + 2 * keys, config.hidden_size)
    norms = (
        Stored.whole(f"{prefix}.query_layernorm.weight", config.head_dim),
        Stored.whole(f"{prefix}.key_layernorm.weight", config.head_dim),
    )
    output = Stored.whole(f"{prefix}.dense.weight", config.hidden_size, queries)
    return AttentionLayout(
        query=fused[:queries],
        key=fused[queries:-keys],
        value=fused[-keys:],
        output=output,
        qk_norm=norms if config.qk_norm else None,
    )


def _experts(prefix: str, hidden_size: int, moe: MoeConfig, names: Container[str]) -> MoeLayout:
    count = moe.num_experts
    width = moe.expert_size
    if f"{prefix}.experts.gate_proj" in names:  # merged by dFactory
        gate = Stored.whole(f"{prefix}.experts.gate_proj", count, width, hidden_size)
        up = Stored.whole(f"{prefix}.experts.up_proj", count, width, hidden_size)
        down = Stored.whole(f"{prefix}.experts.down_proj", count, hidden_size, width)
        experts = tuple(
            FfnLayout(gate[expert], up[expert], down[expert]) for expert in range(count)
        )
    else:
        experts = tuple(
            FfnLayout.under(f"{prefix}.experts.{expert}", hidden_size, width)
            for expert in range(count)
        )
    shared = FfnLayout.under(f"{prefix}.shared_experts", hidden_size, width * moe.num_shared)
    return MoeLayout(
        router=Stored.whole(f"{prefix}.gate.weight", count, hidden_size),
        experts=experts,
        bias=Stored.whole(f"{prefix}.gate.expert_bias", count),
        shared=shared if moe.num_shared else None,
    )


FAMILY = Family(
    name="llada2",
    recognizes=recognizes,
    read_config=read_config,
    layout=layout,
    loop="block_diffusion",
    mask=KnownToken("<|mask|>", 156895),
    stops=(KnownToken("<|endoftext|>", 156892), KnownToken("<|role_end|>", 156900)),
    published_vocab_size=157184,
    block_length_key="block_size",
)
