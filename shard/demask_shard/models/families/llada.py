"""LLaDA-8B and LLaDA-1.5: dense, with full attention."""

from collections.abc import Container

from demask_shard.models.config import ModelConfig
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.families.llama_layout import attention_under
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.layout import FfnLayout, LayerLayout, Layout, Stored


def read_config(config: ConfigReader) -> ModelConfig:
    config.expect("block_type", "llama", default="sequential")
    config.expect("activation_type", "silu", default="swiglu")
    config.expect("layer_norm_type", "rms", default="default")
    config.expect("rope", True, default=False)
    config.expect("block_group_size", 1)
    config.expect("layer_norm_with_affine", True)
    config.refuse("alibi", "attention_layer_norm", "input_emb_norm", "scale_logits", "clip_qkv")
    config.refuse("include_bias", "include_qkv_bias", "bias_for_layer_norm")
    hidden_size = config.count("d_model")
    heads = config.count("n_heads")
    multi_query = config.get("multi_query_attention", bool, False)
    return ModelConfig(
        vocab_size=config.count("embedding_size" if "embedding_size" in config else "vocab_size"),
        hidden_size=hidden_size,
        num_layers=config.count("n_layers"),
        num_heads=heads,
        num_kv_heads=config.count("n_kv_heads", 1 if multi_query else heads),
        head_dim=hidden_size // heads,
        rotary_dim=hidden_size // heads,
        rope_theta=config.get("rope_theta", float, 10000.0),
        norm_eps=config.get("rms_norm_eps", float, 1e-5),
        qk_norm=False,
        ffn_size=config.count("mlp_hidden_size", config.count("mlp_ratio", 4) * hidden_size),
        max_positions=config.count("max_sequence_length", 1024),
        tied_head=config.get("weight_tying", bool, True),
    )


def layout(config: ModelConfig, names: Container[str]) -> Layout:
    root = "model.transformer"
    hidden_size = config.hidden_size
    width = config.ffn_size
    layers = [
        LayerLayout(
            attention_norm=Stored.whole(f"{prefix}.attn_norm.weight", hidden_size),
            attention=attention_under(prefix, config, output="attn_out"),
            mlp_norm=Stored.whole(f"{prefix}.ff_norm.weight", hidden_size),
            mlp=FfnLayout(
                gate=Stored.whole(f"{prefix}.ff_proj.weight", width, hidden_size),
                up=Stored.whole(f"{prefix}.up_proj.weight", width, hidden_size),
                down=Stored.whole(f"{prefix}.ff_out.weight", hidden_size, width),
            ),
        )
        for prefix in (f"{root}.blocks.{layer}" for layer in range(config.num_layers))
    ]
    return Layout.around(
        layers,
        config,
        embedding=f"{root}.wte.weight",
        norm=f"{root}.ln_f.weight",
        head=f"{root}.ff_out.weight",
    )


FAMILY = Family(
    name="llada",
    recognizes=lambda config: config.get("model_type", str) == "llada" and "d_model" in config,
    read_config=read_config,
    layout=layout,
    loop="full_attention",
    mask=KnownToken("<|mdm_mask|>", 126336),
    stops=(KnownToken("<|endoftext|>", 126081), KnownToken("<|eot_id|>", 126348)),
    published_vocab_size=126464,
)
