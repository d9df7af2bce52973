"""This checkout beside an earlier one.

Both are loaded on one GPU of 80 GB, and take turns at the same prompts.
"""

import asyncio
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from benchmarks.cases import SETTINGS, SHAPE, TOKEN_IDS, WORKLOADS
from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.flags import flags
from demask_launcher.load import Workload, measure
from demask_shard.engine.options import EngineOptions

PACKAGES = ("client", "common", "launcher", "router", "shard")
FLAGS = {
    "model": SHAPE,
    "load_format": "random",
    "device": "cuda",
    "kv_tokens": 81920,
    "gpu_memory_fraction": 1.0,
}
LONG_PROMPT = 30_000


@contextmanager
def serving_from(checkout: Path, **options: Any) -> Iterator[str]:
    folders = [str(checkout.resolve() / package) for package in PACKAGES]
    search_path = os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])
    with serving({"PYTHONPATH": search_path}, **FLAGS, **options) as address:
        yield address


async def compare_throughput(clients: list[AsyncClient], workload: Workload) -> dict[str, str]:
    """A lone request gets more runs.

    Its speed depends on the experts that its answer happens to touch.
    """
    runs = 20 if workload.requests == 1 and workload.prompt_tokens < LONG_PROMPT else 5
    one_run = replace(workload, runs=1, warmup_runs=0)
    results = [
        [await measure(client, one_run, SETTINGS, f"{workload} {run}") for client in clients]
        for run in range(1 + runs)
    ]
    earlier, current = zip(*results[1:], strict=True)  # The first run is the warm-up.
    rates = [
        statistics.harmonic_mean([run["tokens_per_second"] for run in side])
        for side in (earlier, current)
    ]
    experts = [
        statistics.mean(run["experts_touched"] for run in side) for side in (earlier, current)
    ]
    return {
        "Requests x prompt": f"{workload.requests} x {workload.prompt_tokens:,}",
        "Earlier, tokens/s": f"{rates[0]:,.0f}",
        "Now, tokens/s": f"{rates[1]:,.0f}",
        "Ratio": f"{rates[1] / rates[0]:.2f}",
        "Experts per layer": f"{experts[0]:.0f} / {experts[1]:.0f}",
    }


async def gap_beside_a_long_prompt(client: AsyncClient, seed: int) -> tuple[float, float]:
    """Returns a stream's longest gap between blocks, and the long prompt's wait, in ms.

    The wait is for that prompt's first block.
    """
    prompts = random.Random(seed)
    short_prompt = prompts.choices(TOKEN_IDS, k=256)
    long_prompt = prompts.choices(TOKEN_IDS, k=LONG_PROMPT)

    async def send_long_prompt() -> float:
        await asyncio.sleep(0.15)
        began = time.perf_counter()
        await client.generate(long_prompt, max_tokens=1, ignore_eos=True, **SETTINGS)
        return time.perf_counter() - began

    async with asyncio.TaskGroup() as group:
        waited = group.create_task(send_long_prompt())
        events = client.stream(short_prompt, max_tokens=768, ignore_eos=True, **SETTINGS)
        arrivals = [time.perf_counter() async for _ in events]
        assert waited.done(), "the stream ended before the long prompt was read"
    longest_gap = max(later - earlier for earlier, later in pairwise(arrivals))
    return 1000 * longest_gap, 1000 * waited.result()


async def compare(earlier_address: str, current_address: str) -> None:
    async with AsyncClient(earlier_address) as earlier, AsyncClient(current_address) as current:
        workloads = [*WORKLOADS, Workload(requests=1, prompt_tokens=LONG_PROMPT)]
        print(
            table(
                [await compare_throughput([earlier, current], workload) for workload in workloads]
            )
        )

        rows = []
        for name, client in (("Earlier", earlier), ("Now", current)):
            gaps, waits = zip(
                *[await gap_beside_a_long_prompt(client, seed) for seed in range(3)], strict=True
            )
            rows.append(
                {
                    "": name,
                    "A stream's longest gap, ms": f"{max(gaps):.0f}",
                    "The long prompt's first block, ms": f"{statistics.median(waits):,.0f}",
                }
            )
        print(f"\n{table(rows)}")


@click.command()
@click.argument("earlier", type=click.Path(exists=True, file_okay=False, path_type=Path))
@flags(EngineOptions, only=("quantization", "pack_weights"))
def main(earlier: Path, **options: Any) -> None:
    """EARLIER is a checkout of another commit, such as `git worktree add` makes.

    The options apply to this checkout alone.
    """
    for package in PACKAGES:
        # Python would fall back on the installed package, and compare this checkout with itself.
        if not (earlier / package).is_dir():
            raise click.UsageError(f"{earlier} is not a checkout of demask: it has no {package}/")
    with (
        serving_from(earlier) as earlier_address,
        serving_from(Path(__file__).parents[1], **options) as current_address,
    ):
        asyncio.run(compare(earlier_address, current_address))


if __name__ == "__main__":
    main()
