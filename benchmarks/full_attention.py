"""Step time of LLaDA-8B and LLaDA-MoE at full shape, with their recommended settings.

The weights are random.
"""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path

from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure
from demask_shard.models.loading.checkpoint import Checkpoint

BYTES_PER_SECOND = 3.1e12  # what an H100 streams from its memory
WORKLOADS = [Workload(requests=requests, runs=2) for requests in (1, 8)]
HEADER = (
    "| Shape | Requests x prompt | ms per step | Weight-read limit, ms | Experts per layer |\n"
    "|---|---|---|---|---|"
)


def weight_read_ms(checkpoint: Checkpoint, experts_touched: float, keeps_embeddings: bool) -> float:
    """The time to read the bfloat16 weights that a step uses."""
    config = checkpoint.config
    weights: float = sum(map(math.prod, checkpoint.family.layout(config, ()).shapes().values()))
    # A step reads the head, and the whole embedding only to make expected embeddings.
    tables_read = 2 if keeps_embeddings else 1
    tables_stored = 1 if config.tied_head else 2
    weights += (tables_read - tables_stored) * config.vocab_size * config.hidden_size
    if moe := config.moe:
        unused_experts = (moe.num_experts - experts_touched) * (config.num_layers - moe.first_layer)
        weights -= unused_experts * 3 * moe.expert_size * config.hidden_size
    return 1000 * 2 * weights / BYTES_PER_SECOND


async def report(checkpoint: Checkpoint, address: str, workloads: Sequence[Workload]) -> None:
    async with AsyncClient(address) as client:
        model = await client.model_info()
        keeps_embeddings = model.defaults.cont_weight > 0 or model.loop == "canvas"
        for workload in workloads:
            result = await measure(client, workload, {})
            experts = result["experts_touched"]
            print(
                f"| {checkpoint.name} | {workload.requests} x {workload.prompt_tokens:,} "
                f"| {result['ms_per_step']:.1f} "
                f"| {weight_read_ms(checkpoint, experts, keeps_embeddings):.1f} | {experts:.0f} |"
            )


def main() -> None:
    print(HEADER)
    for name in ("llada-8b", "llada-moe"):
        folder = Path(__file__).parent / "shapes" / name
        with serving(model=folder, load_format="random", device="cuda") as address:
            asyncio.run(report(Checkpoint(str(folder)), address, WORKLOADS))


if __name__ == "__main__":
    main()
