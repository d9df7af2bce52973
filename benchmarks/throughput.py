"""Tokens per second through the router, at LLaDA2.0-mini's shape on random weights. Needs a GPU of 48 GB or more."""

import asyncio
import time
from pathlib import Path

from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure

SHAPE = Path(__file__).parent / "shapes" / "llada2-mini"
WORKLOADS = [(1, 256), (8, 256), (32, 256), (64, 256), (1, 2048), (32, 2048)]  # requests, prompt tokens
SETTINGS = {"rule": "fixed", "steps": 8, "block_length": 32}  # random weights are never confident


async def report(address: str) -> None:
    print("| Requests | Prompt | Tokens/s | Range | First block, ms | ms per step | Experts per layer |")
    print("|---|---|---|---|---|---|---|")
    async with AsyncClient(address) as client:
        for requests, prompt_tokens in WORKLOADS:
            result = await measure(client, Workload(requests=requests, prompt_tokens=prompt_tokens, runs=5), SETTINGS)
            rates = result["tokens_per_second_by_run"]
            print(
                f"| {requests} | {prompt_tokens:,} | {result['tokens_per_second']:,.0f} "
                f"| {min(rates):,.0f} to {max(rates):,.0f} | {result['first_block_ms']['p50']:,.0f} "
                f"| {result['ms_per_step']:.1f} | {result['experts_touched']:.0f} |"
            )


def main() -> None:
    began = time.monotonic()
    with serving(model=SHAPE, load_format="random", device="cuda") as address:
        print(f"Ready after {time.monotonic() - began:.0f} s.\n")
        asyncio.run(report(address))


if __name__ == "__main__":
    main()
