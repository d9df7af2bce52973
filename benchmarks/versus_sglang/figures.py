"""What one comparison found, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Timing:
    """One engine on one workload."""

    rates: list[float]  # tokens/s, by run
    experts_touched: float  # per layer that has experts, averaged over denoising steps

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass(frozen=True)
class Row:
    """Both engines on one workload."""

    requests: int
    prompt_tokens: int
    demask: Timing
    sglang: Timing
    limit: float  # tokens/s
    first_block_ms: float  # demask's
    ms_per_step: float  # demask's

    @property
    def ratio(self) -> float:
        return self.demask.rate / self.sglang.rate

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        timings: dict[str, Any] = {engine: Timing(**row[engine]) for engine in ("demask", "sglang")}
        return cls(**row | timings)


@dataclass(frozen=True)
class Figures:
    gpu: str
    versions: dict[str, dict[str, str]]  # by engine, then by package
    rows: list[Row]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(saved["gpu"], saved["versions"], [Row.from_json(row) for row in saved["rows"]])
