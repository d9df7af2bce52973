"""The shapes and workloads that the benchmarks share. Most use LLaDA2.0-mini's shape."""

from pathlib import Path
from typing import Any, NamedTuple

from demask_launcher.load import Workload

SHAPES = Path(__file__).parent / "shapes"
SHAPE = SHAPES / "llada2-mini"
TOKEN_IDS = range(150_000)  # No shape in CASES has its mask among them.
STEPS, BLOCK_LENGTH = 8, 32
# Random weights are never confident, so the number of steps is fixed.
SETTINGS: dict[str, Any] = {"rule": "fixed", "steps": STEPS, "block_length": BLOCK_LENGTH}
# A lone request gets more runs, since its speed depends on the experts that it happens to touch.
WORKLOADS = [
    Workload(requests=requests, prompt_tokens=prompt_tokens, runs=9 if requests == 1 else 3)
    for requests, prompt_tokens in [(1, 256), (8, 256), (32, 256), (64, 256), (1, 2048), (32, 2048)]
]


class Case(NamedTuple):
    shape: Path
    settings: dict[str, Any]
    workloads: list[Workload]

    @property
    def context_length(self) -> int:
        return max(workload.prompt_tokens for workload in self.workloads) + 2048


CASES = {
    "llada2-mini": Case(SHAPE, SETTINGS, [*WORKLOADS, Workload(requests=1, prompt_tokens=30_000)]),
    "sdar-4b": Case(
        SHAPES / "sdar-4b",
        {"rule": "fixed", "steps": 2, "block_length": 4},
        [Workload(requests=requests) for requests in (1, 32, 128)],
    ),
    # This one fits a single GPU only with --quantization fp8, on an H200.
    "llada2-flash": Case(
        SHAPES / "llada2-flash", SETTINGS, [Workload(requests=count) for count in (1, 8, 64)]
    ),
    # Trained weights are reported to take about 12 steps. Random ones would take all that they may.
    "diffusiongemma": Case(
        SHAPES / "diffusiongemma",
        {"max_denoising_steps": 12, "block_length": 256, "temperature": 1.0},
        [Workload(requests=1, prompt_tokens=4096, max_tokens=1024)],
    ),
}
