"""demask's side of the comparison."""

import asyncio
import time

from benchmarks.cases import SETTINGS
from benchmarks.versus_sglang.figures import Timing
from benchmarks.versus_sglang.peer.plan import Load, Run
from demask import AsyncClient
from demask_launcher.load import Sample, summarize, time_request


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
    summary = summarize(samples)
    timing = Timing(rates, summary["experts_touched"], summary["latency_ms"]["p50"])
    print(f"demask: {timing}", flush=True)
    return timing


async def _send_run(client: AsyncClient, load: Load, run: Run) -> list[Sample]:
    async def send(prompt: list[int], arrival: float) -> Sample:
        await asyncio.sleep(arrival)
        return await time_request(client, prompt, load.max_tokens, SETTINGS)

    return await asyncio.gather(*map(send, run.prompts, run.arrivals))
