"""Step time of several families at full shape, on random weights and with their presets."""

import asyncio
from pathlib import Path

import click

from benchmarks.cases import SHAPES
from benchmarks.full_attention import time_step
from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.flags import flags
from demask_launcher.load import Workload, measure
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import Checkpoint

NAMES = (
    "diffusiongemma",
    "nemotron-14b",
    "llada2.2-mini",
    "sdar-30b-a3b",
    "dream-7b",
    "fast-dllm-7b",
)
CONTEXT_LENGTH = 32_000
LONGEST_BLOCK = 256  # DiffusionGemma's
WORKLOADS = [Workload(requests=requests, max_tokens=64, runs=1) for requests in (1, 16)]


async def row_of(checkpoint: Checkpoint, address: str, context_length: int) -> dict[str, str]:
    row = {"Shape": checkpoint.name}
    async with AsyncClient(address) as client:
        for workload in WORKLOADS:
            step = await time_step(checkpoint, client, workload)
            cell = f"{step.milliseconds:.1f} / {step.limit:.1f} / {step.experts:.0f}"
            row[f"{workload.requests} x 256: ms per step / limit / experts"] = cell
        # This prompt all but fills the context.
        prompt_tokens = context_length - LONGEST_BLOCK
        long = Workload(
            requests=1, prompt_tokens=prompt_tokens, max_tokens=1, runs=1, warmup_runs=0
        )
        result = await measure(client, long, {})
    row["Longest prompt: first token, s"] = f"{result['latency_ms']['p50'] / 1000:.1f}"
    return row


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path))
@flags(EngineOptions, only=("pack_weights",))
def main(folders: tuple[Path, ...], pack_weights: bool | None) -> None:
    rows = []
    for folder in folders or [SHAPES / name for name in NAMES]:
        checkpoint = Checkpoint(str(folder))
        context_length = min(CONTEXT_LENGTH, checkpoint.config.max_positions)
        options = {"context_length": context_length, "pack_weights": pack_weights}
        with serving(model=folder, load_format="random", device="cuda", **options) as address:
            rows.append(asyncio.run(row_of(checkpoint, address, context_length)))
        print(f"\n{table(rows)}")  # Each shape takes long, so the table is shown as it grows.


if __name__ == "__main__":
    main()
