"""Careful reading of config.json."""

import json
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from demask_common.errors import StartupError

T = TypeVar("T", int, float, bool, str)


class ConfigReader:
    """config.json, read so that every error names its key. A null counts as absent."""

    def __init__(self, values: dict[str, Any], file: str = "config.json", path: str = "") -> None:
        """`path` leads to these values within the file, as in "text_config."."""
        # transformers 5 saves the rotary settings under one key.
        rope = values.get("rope_parameters")
        merged = {**values, **rope} if isinstance(rope, dict) else values
        self._values = {key: value for key, value in merged.items() if value is not None}
        self._file = file
        self._path = path

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def raw(self, key: str) -> object:
        """For a key whose values have several types. It is None if the key is absent."""
        return self._values.get(key)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._required(key, default)
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise self.error(key, f"must be of type {kind.__name__}, not {json.dumps(value)}")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(key, f"must be finite, not {value}")
        return kind(value)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, int, default)
        if value < least:
            raise self.error(key, f"must be at least {least}, not {value}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if value <= 0:
            raise self.error(key, f"must be above 0, not {value}")
        return value

    def items_of(self, key: str) -> list[object]:
        value = self._required(key)
        if not isinstance(value, list):
            raise self.error(key, f"must be a list, not {json.dumps(value)}")
        return value

    def section(self, key: str) -> "ConfigReader":
        value = self._required(key)
        if not isinstance(value, dict):
            raise self.error(key, f"must be an object, not {json.dumps(value)}")
        return ConfigReader(value, self._file, f"{self._path}{key}.")

    def expect(self, key: str, supported: object, default: object = None) -> None:
        """Refuses any other value than the one we implement.

        `default` is what the model's own code assumes.
        """
        value = self._values.get(key, default)
        if value is not None and value != supported:
            source = "" if key in self else " (its default)"
            raise self.error(
                key, f"= {json.dumps(value)}{source} is not supported, only {json.dumps(supported)}"
            )

    def refuse(self, *keys: str) -> None:
        """Refuses features that are switched on."""
        for key in keys:
            if self._values.get(key):
                raise self.error(key, f"= {json.dumps(self._values[key])} is not supported")

    def error(self, key: str, violation: str) -> StartupError:
        return StartupError(f"{self._file}: {self._path}{key} {violation}")

    def _required(self, key: str, default: object = None) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise StartupError(f"{self._file} has no {self._path}{key}")
        return value
