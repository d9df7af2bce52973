"""What SGLang is asked to run.

The plan crosses to another Python, so it is made of the standard library alone.
"""

from pathlib import Path
from typing import NamedTuple


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    max_tokens: int
    runs: int  # after one warm-up


class Plan(NamedTuple):
    shape: Path
    steps: int  # per block
    block_length: int
    loads: list[Load]
