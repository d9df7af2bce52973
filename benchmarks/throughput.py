"""Tokens per second through the router, at LLaDA2.0-mini's shape on random weights. Needs a GPU of 48 GB or more."""

import asyncio
import time
from pathlib import Path
from typing import Any

from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure

SHAPE = Path(__file__).parent / "shapes" / "llada2-mini"
WORKLOADS = [
    Workload(requests=requests, prompt_tokens=prompt_tokens, runs=5)
    for requests, prompt_tokens in [(1, 256), (8, 256), (32, 256), (64, 256), (1, 2048), (32, 2048)]
]
STEPS, BLOCK_LENGTH = 8, 32
SETTINGS = {"rule": "fixed", "steps": STEPS, "block_length": BLOCK_LENGTH}  # random weights are never confident


def measure_workloads(repeatable: bool = False, **flags: Any) -> list[dict[str, Any]]:
    """Starts a server, and gives what `measure` finds for each workload. No two workloads share a prompt."""

    async def load(address: str) -> list[dict[str, Any]]:
        async with AsyncClient(address) as client:
            return [await measure(client, each, SETTINGS, repr(each) if repeatable else None) for each in WORKLOADS]

    began = time.monotonic()
    with serving(model=SHAPE, load_format="random", device="cuda", **flags) as address:
        print(f"demask was ready after {time.monotonic() - began:.0f} s.\n")
        return asyncio.run(load(address))


def spread(rates: list[float]) -> str:
    return f"{min(rates):,.0f} to {max(rates):,.0f}"


def main() -> None:
    results = measure_workloads()
    print("| Requests | Prompt | Tokens/s | Range | First block, ms | ms per step | Experts per layer |")
    print("|---|---|---|---|---|---|---|")
    for result in results:
        print(
            f"| {result['requests']} | {result['prompt_tokens']:,} | {result['tokens_per_second']:,.0f} "
            f"| {spread(result['tokens_per_second_by_run'])} | {result['first_block_ms']['p50']:,.0f} "
            f"| {result['ms_per_step']:.1f} | {result['experts_touched']:.0f} |"
        )


if __name__ == "__main__":
    main()
