"""demask's side of the comparison."""

import asyncio
import statistics
import time

from benchmarks.cases import SETTINGS
from benchmarks.versus_sglang.figures import Timing
from benchmarks.versus_sglang.peer.plan import Load, Run
from demask import AsyncClient
from demask_launcher.load import Sample, time_request


async def time_loads(address: str, loads: list[Load]) -> list[Timing]:
    async with AsyncClient(address) as client:
        return [await _time_load(client, load) for load in loads]


async def _time_load(client: AsyncClient, load: Load) -> Timing:
    await _send_run(client, load, load.warm_up)
    rates, samples = [], []
    for run in load.runs:
        began = time.perf_counter()
        results = await _send_run(client, load, run)
        rates.append(sum(sample.tokens for sample in results) / (time.perf_counter() - began))
        samples += results
    experts_touched = statistics.mean(sample.stats.experts_touched for sample in samples)
    latency_ms = 1000 * statistics.median(sample.seconds for sample in samples)
    return Timing(rates, experts_touched, latency_ms)


async def _send_run(client: AsyncClient, load: Load, run: Run) -> list[Sample]:
    async def send(prompt: list[int], arrival: float) -> Sample:
        await asyncio.sleep(arrival)
        return await time_request(client, prompt, load.max_tokens, SETTINGS)

    return await asyncio.gather(*map(send, run.prompts, run.arrivals))
