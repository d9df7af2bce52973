"""Causal models of the Llama architecture.

They have no mask, and are decoded by Jacobi iteration.
"""

from demask_shard.models.config import ModelConfig
from demask_shard.models.families.family import Family
from demask_shard.models.families.llama_layout import dense_layout
from demask_shard.models.loading.config_reader import ConfigReader


def read_config(
    config: ConfigReader,
    head_dim: int | None = None,
    max_positions: int = 2048,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    ffn_size: int | None = None,
) -> ModelConfig:
    """The arguments are the defaults in which related families differ."""
    config.refuse("attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window")
    config.expect("hidden_act", "silu")
    config.expect("partial_rotary_factor", 1)
    hidden_size = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", head_dim or hidden_size // heads)
    return ModelConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        num_layers=config.count("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        rotary_dim=head_dim,
        rope_theta=config.get("rope_theta", float, 10000.0),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        qk_norm=qk_norm,
        ffn_size=config.count("intermediate_size", ffn_size),
        max_positions=config.count("max_position_embeddings", max_positions),
        tied_head=config.get("tie_word_embeddings", bool, False),
        qkv_bias=qkv_bias,
    )


FAMILY = Family(
    name="llama",
    recognizes=lambda config: config.get("model_type", str) == "llama",
    read_config=read_config,
    layout=dense_layout,
    loop="jacobi",
    mask=None,
    stops=(),
)
