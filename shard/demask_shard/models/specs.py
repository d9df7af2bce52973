"""A model as a list of layer descriptions.

The transformer and the layout of its KV follow from them.
"""

from dataclasses import dataclass

from demask_shard.models.config import ModelConfig, MoeConfig


@dataclass(frozen=True, kw_only=True)
class RotarySpec:
    channels: int  # the leading channels of each head that rotate
    theta: float
    max_positions: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    rotary: RotarySpec


@dataclass(frozen=True)
class FeedForwardSpec:
    width: int


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: FeedForwardSpec | MoeConfig


def uniform_layers(config: ModelConfig) -> list[LayerSpec]:
    """The layers of a model whose attention has one shape throughout."""
    rotary = RotarySpec(
        channels=config.rotary_dim, theta=config.rope_theta, max_positions=config.max_positions
    )
    attention = AttentionSpec(
        heads=config.num_heads,
        kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        qk_norm=config.qk_norm,
        rotary=rotary,
    )
    dense = FeedForwardSpec(config.ffn_size)
    return [
        LayerSpec(attention, config.moe_of(layer) or dense) for layer in range(config.num_layers)
    ]
