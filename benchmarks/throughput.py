"""Tokens per second through the router, for one of the shapes in `cases`, on random weights."""

import asyncio
import time
from typing import Any

import click

from benchmarks.cases import CASES, Case
from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.flags import flags
from demask_launcher.load import measure
from demask_shard.engine.options import EngineOptions


async def measure_case(address: str, case: Case) -> list[dict[str, Any]]:
    """The prompts are the same every time, and no two workloads share one."""
    async with AsyncClient(address) as client:
        return [await measure(client, each, case.settings, repr(each)) for each in case.workloads]


def spread(rates: list[float]) -> str:
    return f"{min(rates):,.0f} to {max(rates):,.0f}"


def row_of(result: dict[str, Any]) -> dict[str, str]:
    return {
        "Requests": f"{result['requests']}",
        "Prompt": f"{result['prompt_tokens']:,}",
        "Tokens/s": f"{result['tokens_per_second']:,.0f}",
        "Range": spread(result["tokens_per_second_by_run"]),
        "First block, ms": f"{result['first_block_ms']['p50']:,.0f}",
        "ms per step": f"{result['ms_per_step']:.2f}",
        "Experts per layer": f"{result['experts_touched']:.0f}",
    }


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(CASES)), default="llada2-mini")
@flags(EngineOptions, only=("quantization", "pack_weights"))
def main(name: str, **options: Any) -> None:
    case = CASES[name]
    began = time.monotonic()
    options |= {"load_format": "random", "device": "cuda", "context_length": case.context_length}
    with serving(model=case.shape, **options) as address:
        print(f"demask was ready after {time.monotonic() - began:.0f} s.\n")
        results = asyncio.run(measure_case(address, case))
    print(table([row_of(result) for result in results]))


if __name__ == "__main__":
    main()
