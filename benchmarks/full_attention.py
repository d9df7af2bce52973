"""Step time of LLaDA-8B and LLaDA-MoE at full shape, with their recommended settings.

The weights are random.
"""

import asyncio
import math
from pathlib import Path
from typing import NamedTuple

from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure
from demask_shard.models.loading.checkpoint import Checkpoint

BYTES_PER_SECOND = 3.1e12  # what an H100 streams from its memory
HEADER = (
    "| Shape | Requests | ms per step | Weight-read limit, ms | Experts per layer |\n"
    "|---|---|---|---|---|"
)


class Step(NamedTuple):
    milliseconds: float
    limit: float  # the milliseconds that reading its weights takes
    experts: float  # touched per layer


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


async def time_step(checkpoint: Checkpoint, client: AsyncClient, workload: Workload) -> Step:
    model = await client.model_info()
    keeps_embeddings = model.defaults.cont_weight > 0 or model.loop == "canvas"
    result = await measure(client, workload, {})
    experts = result["experts_touched"]
    limit = weight_read_ms(checkpoint, experts, keeps_embeddings)
    return Step(result["ms_per_step"], limit, experts)


async def report(checkpoint: Checkpoint, address: str) -> None:
    async with AsyncClient(address) as client:
        for requests in (1, 8):
            step = await time_step(checkpoint, client, Workload(requests=requests, runs=2))
            print(
                f"| {checkpoint.name} | {requests} | {step.milliseconds:.1f} "
                f"| {step.limit:.1f} | {step.experts:.0f} |"
            )


def main() -> None:
    print(HEADER)
    for name in ("llada-8b", "llada-moe"):
        folder = Path(__file__).parent / "shapes" / name
        with serving(model=folder, load_format="random", device="cuda") as address:
            asyncio.run(report(Checkpoint(str(folder)), address))


if __name__ == "__main__":
    main()
