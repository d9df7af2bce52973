"""Step time of LLaDA-8B and LLaDA-MoE at full shape, with their recommended settings.

The weights are random.
"""

import asyncio
import math
from pathlib import Path

from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Workload, measure
from demask_shard.models.loading.checkpoint import Checkpoint

BYTES_PER_SECOND = 3.1e12  # what an H100 streams from its memory


def weight_read_ms(checkpoint: Checkpoint, experts_touched: float, smoothing: bool) -> float:
    """The time to read, once, the bfloat16 weights that a step uses."""
    config = checkpoint.config
    weights: float = sum(map(math.prod, checkpoint.family.layout(config, ()).shapes().values()))
    if not smoothing:  # which alone reads the whole embedding
        weights -= config.vocab_size * config.hidden_size
    if moe := config.moe:
        unused_experts = (moe.num_experts - experts_touched) * config.num_layers
        weights -= unused_experts * 3 * moe.expert_size * config.hidden_size
    return 1000 * 2 * weights / BYTES_PER_SECOND


async def report(checkpoint: Checkpoint, address: str) -> None:
    async with AsyncClient(address) as client:
        smoothing = (await client.model_info()).defaults.cont_weight > 0
        for requests in (1, 8):
            result = await measure(client, Workload(requests=requests, runs=2), {})
            experts = result["experts_touched"]
            print(
                f"| {checkpoint.name} | {requests} | {result['ms_per_step']:.1f} "
                f"| {weight_read_ms(checkpoint, experts, smoothing):.1f} | {experts:.0f} |"
            )


def main() -> None:
    print(
        "| Shape | Requests | ms per step | Weight-read limit, ms | Experts per layer |\n"
        "|---|---|---|---|---|"
    )
    for name in ("llada-8b", "llada-moe"):
        folder = Path(__file__).parent / "shapes" / name
        with serving(model=folder, load_format="random", device="cuda") as address:
            asyncio.run(report(Checkpoint(str(folder)), address))


if __name__ == "__main__":
    main()
