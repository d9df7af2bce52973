"""Careful reading of config.json."""

import json
import math
from typing import Any, TypeVar

from demask_common.errors import StartupError

T = TypeVar("T", int, float, bool, str)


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
            raise StartupError(
                f"config.json: {key} must be of type {kind.__name__}, not {json.dumps(value)}"
            )
        if isinstance(value, float) and not math.isfinite(value):
            raise StartupError(f"config.json: {key} must be finite, not {value}")
        return kind(value)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, int, default)
        if value < least:
            raise StartupError(f"config.json: {key} must be at least {least}, not {value}")
        return value

    def expect(self, key: str, supported: object, default: object = None) -> None:
        """Refuses any other value than the one we implement.

        `default` is what the model's own code assumes.
        """
        value = self._values.get(key, default)
        if value is not None and value != supported:
            source = "" if key in self else " (its default)"
            raise StartupError(
                f"config.json: {key} = {json.dumps(value)}{source} is not supported, "
                f"only {json.dumps(supported)}"
            )

    def refuse(self, *keys: str) -> None:
        """Refuses features that are switched on."""
        for key in keys:
            if self._values.get(key):
                raise StartupError(
                    f"config.json: {key} = {json.dumps(self._values[key])} is not supported"
                )

    def refuse_rotary_scaling(self) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            value = self._values.get(key)
            unnamed = "default" if key == "rope_parameters" else None
            if isinstance(value, dict):
                rope_type = value.get("rope_type", value.get("type", unnamed))
                if rope_type == "default":
                    continue
            self.refuse(key)
