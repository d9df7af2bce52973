"""A model as a list of layer descriptions.

The transformer and the layout of its KV follow from them.
"""

from dataclasses import dataclass

from demask_shard.models.config import ModelConfig, MoeConfig, QueryScaling, RotaryScaling


@dataclass(frozen=True, kw_only=True)
class RotarySpec:
    channels: int  # the leading channels of each head that rotate
    theta: float
    max_positions: int
    scaling: RotaryScaling | None = None
    turning_pairs: int | None = None  # If set, the pairs after these have a frequency of 0.


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    rotary: RotarySpec
    qkv_bias: bool = False
    value_norm: bool = False  # whether values are normalised too, without a weight
    score_scale: float | None = None  # None means 1 / sqrt(head_dim).
    query_scaling: QueryScaling | None = None
    window: int | None = None  # If set, a block sees only `window` - 1 earlier positions.


@dataclass(frozen=True)
class FeedForwardSpec:
    width: int
    activation: str = "silu"


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: FeedForwardSpec | MoeConfig


def uniform_layers(config: ModelConfig) -> list[LayerSpec]:
    """The layers of a model whose attention has one shape throughout."""
    rotary = RotarySpec(
        channels=config.rotary_dim,
        theta=config.rope_theta,
        max_positions=config.max_positions,
        scaling=config.rope_scaling,
    )
    attention = AttentionSpec(
        heads=config.num_heads,
        kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        qk_norm=config.qk_norm,
        rotary=rotary,
        qkv_bias=config.qkv_bias,
        query_scaling=config.query_scaling,
    )
    dense = FeedForwardSpec(config.ffn_size)
    return [
        LayerSpec(attention, config.moe_of(layer) or dense) for layer in range(config.num_layers)
    ]
