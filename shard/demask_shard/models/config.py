"""A model's shape, in terms common to all families, and careful reading of config.json."""

import json
import math
from dataclasses import dataclass
from typing import Any, TypeVar

from demask_common.errors import StartupError

T = TypeVar("T", int, float, bool, str)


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
        if remainder or self.top_groups > self.groups or (self.top_groups < self.groups and group_size < 2):
            raise StartupError(
                f"config.json: cannot choose {self.top_groups} of {self.groups} groups of {self.num_experts} experts"
            )
        if self.top_k > self.top_groups * group_size:
            raise StartupError(f"config.json: cannot choose {self.top_k} of {self.top_groups * group_size} experts")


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
            raise StartupError(f"config.json: {self.num_heads} heads cannot share {self.num_kv_heads} key/value heads")
        if self.rope_theta <= 0 or self.norm_eps < 0:
            raise StartupError("config.json: rope_theta must be positive, and rms_norm_eps not negative")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise StartupError(f"config.json: cannot rotate {self.rotary_dim} of a head's {self.head_dim} channels")

    def moe_of(self, layer: int) -> MoeConfig | None:
        return self.moe if self.moe and layer >= self.moe.first_layer else None


class ConfigReader:
    """config.json, read so that every error names its key. A null counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        # transformers 5 saves the rotary settings under one key.
        rope = values.get("rope_parameters")
        merged = {**values, **rope} if isinstance(rope, dict) else values
        self._values = {key: value for key, value in merged.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._values.get(key, default)
        if value is None:
            raise StartupError(f"config.json has no {key}")
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise StartupError(f"config.json: {key} must be of type {kind.__name__}, not {json.dumps(value)}")
        if isinstance(value, float) and not math.isfinite(value):
            raise StartupError(f"config.json: {key} must be finite, not {value}")
        return kind(value)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, int, default)
        if value < least:
            raise StartupError(f"config.json: {key} must be at least {least}, not {value}")
        return value

    def expect(self, key: str, supported: object, default: object = None) -> None:
        """Refuses any other value than the one we implement. `default` is what the model's own code assumes."""
        value = self._values.get(key, default)
        if value is not None and value != supported:
            source = "" if key in self else " (its default)"
            raise StartupError(
                f"config.json: {key} = {json.dumps(value)}{source} is not supported, only {json.dumps(supported)}"
            )

    def refuse(self, *keys: str) -> None:
        """Refuses features that are switched on."""
        for key in keys:
            if self._values.get(key):
                raise StartupError(f"config.json: {key} = {json.dumps(self._values[key])} is not supported")

    def refuse_rotary_scaling(self) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            value = self._values.get(key)
            unnamed = "default" if key == "rope_parameters" else None
            if not isinstance(value, dict) or value.get("rope_type", value.get("type", unnamed)) != "default":
                self.refuse(key)
