"""What a config.json says of a model, in terms common to all families.

Fields that are not at their defaults are part of a model's fingerprint. So that fingerprints last,
give a new field a default that means what models did before, and change no name or default.
"""

from dataclasses import dataclass

from demask_common.errors import StartupError


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    top_k: int
    expert_size: int
    sigmoid: bool
    first_layer: int = 0  # layers below it are dense
    num_shared: int = 0
    groups: int = 1
    top_groups: int = 1
    normalize: bool = False
    scale: float = 1.0

    def __post_init__(self) -> None:
        group_size, remainder = divmod(self.num_experts, self.groups)
        if (
            remainder
            or self.top_groups > self.groups
            or (self.top_groups < self.groups and group_size < 2)
        ):
            raise StartupError(
                f"config.json: cannot choose {self.top_groups} of {self.groups} groups "
                f"of {self.num_experts} experts"
            )
        if self.top_k > self.top_groups * group_size:
            raise StartupError(
                f"config.json: cannot choose {self.top_k} of {self.top_groups * group_size} experts"
            )


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int  # the leading channels of each head that rotate
    rope_theta: float
    norm_eps: float
    qk_norm: bool
    ffn_size: int  # of dense layers
    max_positions: int
    tied_head: bool
    moe: MoeConfig | None = None

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise StartupError(
                f"config.json: {self.num_heads} heads cannot share "
                f"{self.num_kv_heads} key/value heads"
            )
        if self.rope_theta <= 0 or self.norm_eps < 0:
            raise StartupError(
                "config.json: rope_theta must be positive, and rms_norm_eps not negative"
            )
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise StartupError(
                f"config.json: cannot rotate {self.rotary_dim} of a head's {self.head_dim} channels"
            )

    def moe_of(self, layer: int) -> MoeConfig | None:
        return self.moe if self.moe and layer >= self.moe.first_layer else None
