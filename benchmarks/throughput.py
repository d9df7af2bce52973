"""Tokens per second through the router, at LLaDA2.0-mini's shape on random weights.

It needs a GPU of 48 GB or more.
"""

import asyncio
import time
from pathlib import Path
from typing import Any

from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure

SHAPE = Path(__file__).parent / "shapes" / "llada2-mini"
WORKLOADS = [
    Workload(requests=requests, prompt_tokens=prompt_tokens, runs=5)
    for requests, prompt_tokens in [(1, 256), (8, 256), (32, 256), (64, 256), (1, 2048), (32, 2048)]
]
STEPS, BLOCK_LENGTH = 8, 32
# Random weights are never confident, so the number of steps is fixed.
SETTINGS: dict[str, Any] = {"rule": "fixed", "steps": STEPS, "block_length": BLOCK_LENGTH}


def measure_workloads(
    workloads: list[Workload], repeatable: bool = False, **flags: Any
) -> list[dict[str, Any]]:
    """Starts a server, and gives what `measure` finds for each workload.

    No two workloads share a prompt.
    """

    async def load(address: str) -> list[dict[str, Any]]:
        async with AsyncClient(address) as client:
            return [
                await measure(client, each, SETTINGS, repr(each) if repeatable else None)
                for each in workloads
            ]

    began = time.monotonic()
    with serving(model=SHAPE, load_format="random", device="cuda", **flags) as address:
        print(f"demask was ready after {time.monotonic() - began:.0f} s.\n")
        return asyncio.run(load(address))


def spread(rates: list[float]) -> str:
    return f"{min(rates):,.0f} to {max(rates):,.0f}"


def main() -> None:
    rows = [
        {
            "Requests": f"{result['requests']}",
            "Prompt": f"{result['prompt_tokens']:,}",
            "Tokens/s": f"{result['tokens_per_second']:,.0f}",
            "Range": spread(result["tokens_per_second_by_run"]),
            "First block, ms": f"{result['first_block_ms']['p50']:,.0f}",
            "ms per step": f"{result['ms_per_step']:.1f}",
            "Experts per layer": f"{result['experts_touched']:.0f}",
        }
        for result in measure_workloads(WORKLOADS)
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
