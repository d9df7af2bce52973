"""Requests that arrive at the router at random, with mixed lengths, rules and temperatures."""

import asyncio
import math
import random
import time
from typing import Any, NamedTuple

from benchmarks.cases import SHAPE, TOKEN_IDS
from benchmarks.tables import table
from demask import AsyncClient
from demask_launcher.child import serving
from demask_launcher.load import Sample, summarize, time_request

RATES = (2, 8, 32)  # requests per second
SECONDS = 10  # of arrivals
# On random weights the other rules unmask only a token or two per step, so half of the requests use
# `fixed`.
RULES: list[dict[str, Any]] = [
    *({"rule": "fixed", "steps": steps} for steps in (4, 8, 8, 8, 16)),
    *({"rule": rule} for rule in ("threshold", "credit", "hierarchy", "soft", "joint")),
]
TEMPERATURES = (0.0, 0.0, 0.7, 1.0)


class Arrival(NamedTuple):
    seconds: float
    prompt: list[int]
    max_tokens: int
    settings: dict[str, Any]


def arrivals(rate: float, seconds: float) -> list[Arrival]:
    """A Poisson process, the same every time."""
    draws, at, drawn = random.Random(rate), 0.0, list[Arrival]()

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    while (at := at + draws.expovariate(rate)) < seconds:
        settings = draws.choice(RULES) | {
            "temperature": draws.choice(TEMPERATURES),
            "seed": len(drawn),
        }
        drawn.append(
            Arrival(
                at,
                draws.choices(TOKEN_IDS, k=log_uniform(32, 4096)),
                log_uniform(32, 512),
                settings,
            )
        )
    return drawn


async def replay(address: str, rate: float) -> dict[str, str]:
    async def send(arrival: Arrival) -> Sample:
        await asyncio.sleep(arrival.seconds)
        return await time_request(client, arrival.prompt, arrival.max_tokens, arrival.settings)

    def spread(name: str) -> str:
        return " / ".join(f"{milliseconds:,.0f}" for milliseconds in result[name].values())

    planned = arrivals(rate, SECONDS)
    async with AsyncClient(address) as client:
        await client.model_info()  # connects
        began = time.perf_counter()
        samples = await asyncio.gather(*map(send, planned))
        seconds = time.perf_counter() - began
    result = summarize(samples)
    return {
        "Arrivals per second": f"{rate}",
        "Requests": f"{len(samples)}",
        "In flight, mean": f"{sum(sample.seconds for sample in samples) / seconds:.0f}",
        "Tokens/s": f"{sum(sample.tokens for sample in samples) / seconds:,.0f}",
        "Tokens per step": f"{result['tokens_per_step']:.1f}",
        "ms per step": f"{result['ms_per_step']:.1f}",
        "Experts per layer": f"{result['experts_touched']:.0f}",
        "First block, ms: p50 / p90 / p99": spread("first_block_ms"),
        "Whole answer, ms: p50 / p90 / p99": spread("latency_ms"),
    }


def main() -> None:
    with serving(model=SHAPE, load_format="random", device="cuda") as address:
        print(table([asyncio.run(replay(address, rate)) for rate in RATES]))


if __name__ == "__main__":
    main()
