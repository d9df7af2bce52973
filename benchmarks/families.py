"""Step time of several families at full shape, on random weights and with their presets."""

import asyncio
from pathlib import Path

import click

from benchmarks.full_attention import HEADER, report
from demask_launcher.child import serving
from demask_launcher.load import Workload
from demask_shard.models.loading.checkpoint import Checkpoint

SHAPES = Path(__file__).parent / "shapes"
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


def workloads(context_length: int) -> list[Workload]:
    """The last has a prompt that all but fills the context."""
    long_prompt = context_length - LONGEST_BLOCK
    return [
        Workload(requests=1, max_tokens=64, runs=2),
        Workload(requests=16, max_tokens=64, runs=1),
        Workload(requests=1, prompt_tokens=long_prompt, max_tokens=8, runs=1, warmup_runs=0),
    ]


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(folders: tuple[Path, ...]) -> None:
    print(HEADER)
    for folder in folders or [SHAPES / name for name in NAMES]:
        checkpoint = Checkpoint(str(folder))
        context_length = min(CONTEXT_LENGTH, checkpoint.config.max_positions)
        with serving(model=folder, load_format="random", context_length=context_length) as address:
            asyncio.run(report(checkpoint, address, workloads(context_length)))


if __name__ == "__main__":
    main()
