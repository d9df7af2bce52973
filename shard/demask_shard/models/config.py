"""What a config.json says of a model, in terms common to all families.

Fields that are not at their defaults are part of a model's fingerprint. So that fingerprints last,
give a new field a default that means what models did before, and change no name or default.
"""

from dataclasses import dataclass

from demask_common.errors import StartupError


@dataclass(frozen=True)
class RotaryScaling:
    """How rotary frequencies are lowered for a longer context, in transformers' terms."""

    rope_type: str  # "linear", "llama3" or "yarn"
    factor: float
    original_positions: int = 0
    # A pair of channels is slowed fully if it turns less often than `slow_turns` over the original
    # positions, and not at all if it turns more often than `fast_turns`.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = True  # whether YaRN's ramp begins and ends at whole pairs
    attention_factor: float = 1.0  # It multiplies the cosines and sines.


@dataclass(frozen=True)
class QueryScaling:
    """Queries at position p are multiplied by 1 + beta·ln(1 + ⌊p / period⌋), as in Llama 4."""

    beta: float
    period: int


@dataclass(frozen=True)
class ExpertPool:
    """The positions of each block vote for a pool of experts, and choose only within it."""

    size: int
    block_length: int


@dataclass(frozen=True)
class GemmaConfig:
    """What only DiffusionGemma has. The rest of its ModelConfig describes the sliding layers."""

    window: int
    global_layers: tuple[int, ...]
    global_kv_heads: int
    global_head_dim: int
    global_rope_theta: float
    global_turning_pairs: int  # The other pairs of a global head do not rotate.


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
    pool: ExpertPool | None = None
    gains: bool = False  # whether each expert's weight is multiplied by a learned number
    activation: str = "silu"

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
        if self.pool and not self.top_k <= self.pool.size <= self.num_experts:
            raise StartupError(
                f"config.json: expert_capacity must be from {self.top_k} to {self.num_experts}, "
                f"not {self.pool.size}"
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
    rope_scaling: RotaryScaling | None = None
    query_scaling: QueryScaling | None = None
    qkv_bias: bool = False
    logit_cap: float | None = None  # Logits become cap·tanh(logit / cap).
    indel_ids: tuple[int, int] | None = None  # the tokens that mean "delete" and "insert"
    gemma: GemmaConfig | None = None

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
        ids = self.indel_ids
        if ids and (ids[0] == ids[1] or max(ids) >= self.vocab_size):
            raise StartupError(
                "config.json: delete_token_id and split_token_id must be two ids of the vocabulary"
            )

    def moe_of(self, layer: int) -> MoeConfig | None:
        return self.moe if self.moe and layer >= self.moe.first_layer else None
