"""What one comparison found, and its JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

# The contenders' names. demask runs once for each format of its weights.
DEFAULT, UNPACKED, FP8, SGLANG = "demask", "--no-pack-weights", "--quantization fp8", "SGLang"


@dataclass(frozen=True)
class Timing:
    """One contender on one workload."""

    rates: list[float]  # tokens/s, by run
    experts_touched: float  # per layer that has experts, averaged over denoising steps
    latency_ms: float  # of a whole answer, at the median

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass(frozen=True)
class Row:
    """All contenders on one workload."""

    requests: int
    prompt_tokens: int
    arrivals_per_second: float | None  # None if the requests start together
    timings: dict[str, Timing]  # by contender

    def ratio(self, contender: str) -> float:
        return self.timings[contender].rate / self.timings[SGLANG].rate


@dataclass(frozen=True)
class Figures:
    gpu: str
    versions: dict[str, dict[str, str]]  # by engine, then by package
    rows: list[Row]

    @property
    def simultaneous(self) -> list[Row]:
        return [row for row in self.rows if not row.arrivals_per_second]

    @property
    def staggered(self) -> list[Row]:
        return [row for row in self.rows if row.arrivals_per_second]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        return TypeAdapter(cls).validate_json(path.read_bytes())
