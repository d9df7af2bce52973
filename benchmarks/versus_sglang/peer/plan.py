"""What both engines are asked to run.

The plan crosses to another Python, so it is made of the standard library alone.
"""

from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    prompts: list[list[int]]
    arrivals: list[float]  # seconds from the start, for each prompt


class Load(NamedTuple):
    max_tokens: int
    warm_up: Run
    runs: list[Run]

    @property
    def is_staggered(self) -> bool:
        return any(self.warm_up.arrivals)


class Plan(NamedTuple):
    shape: Path
    steps: int  # per block
    block_length: int
    loads: list[Load]
    # Whether SGLang lets a finished block leave the batch before the others (its `dllm_fdfo`).
    first_done_first_out: bool = False
