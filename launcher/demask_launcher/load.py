"""Loads a router with random prompts, and measures what comes back."""

import asyncio
import math
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from demask import AsyncClient
from demask.v1 import inference_pb2 as pb
from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int = option(8, "Requests per run.", low=1, high=1_000_000)
    concurrency: int | None = option(
        None, "Most requests in flight. Default: all start together.", low=1
    )
    prompt_tokens: int = option(256, "Length of each random prompt.", low=1, high=1_000_000)
    max_tokens: int = option(256, "Length of each answer; stop ids are ignored.", low=1)
    runs: int = option(3, "Measured runs.", low=1)
    warmup_runs: int = option(1, "Runs before those.", low=0)


class Sample(NamedTuple):
    """One request, timed at the client."""

    first_block_seconds: float
    seconds: float
    tokens: int
    stats: pb.Stats


async def time_request(
    client: AsyncClient, prompt: list[int], max_tokens: int, settings: dict[str, Any]
) -> Sample:
    began = time.perf_counter()
    events = client.stream(prompt, max_tokens=max_tokens, ignore_eos=True, **settings)
    timed_events = [(time.perf_counter() - began, event) async for event in events]
    first_block_seconds, _ = timed_events[0]
    seconds, ending = timed_events[-1]
    assert ending.usage and ending.stats
    return Sample(first_block_seconds, seconds, ending.usage.completion_tokens, ending.stats)


async def measure(
    client: AsyncClient,
    workload: Workload,
    settings: dict[str, Any],
    seed: str | None = None,
    model_name: str | None = None,
) -> dict[str, Any]:
    """Tokens/s is the median over runs; the rest pools the requests of all runs."""
    model = await client.model_info(model=model_name)
    options = settings | {"model": model_name}
    refused_ids = set(model.reserved_token_ids)
    if model.HasField("mask_id"):
        refused_ids.add(model.mask_id)
    token_ids = [token_id for token_id in range(model.vocab_size) if token_id not in refused_ids]
    slots = asyncio.Semaphore(workload.concurrency or workload.requests)
    prompts = random.Random(seed)  # Without a seed the prompts never repeat, so no cache can help.

    async def send(prompt: list[int]) -> Sample:
        async with slots:
            return await time_request(client, prompt, workload.max_tokens, options)

    samples: list[Sample] = []
    rates = []
    for run in range(workload.warmup_runs + workload.runs):
        batch = [
            prompts.choices(token_ids, k=workload.prompt_tokens) for _ in range(workload.requests)
        ]
        began = time.perf_counter()
        results = await asyncio.gather(*map(send, batch))
        if run >= workload.warmup_runs:
            rates.append(sum(sample.tokens for sample in results) / (time.perf_counter() - began))
            samples += results

    return {
        "model": model.name,
        **vars(workload),
        "settings": settings,
        "tokens_per_second": statistics.median(rates),
        "tokens_per_second_by_run": rates,
        **summarize(samples),
    }


def summarize(samples: list[Sample]) -> dict[str, Any]:
    steps = sum(sample.stats.steps for sample in samples)
    return {
        "first_block_ms": percentiles([1000 * sample.first_block_seconds for sample in samples]),
        "latency_ms": percentiles([1000 * sample.seconds for sample in samples]),
        "ms_per_step": 1000 * sum(sample.stats.decode_seconds for sample in samples) / steps
        if steps
        else None,
        "tokens_per_step": sum(sample.tokens for sample in samples) / steps if steps else None,
        "experts_touched": statistics.mean(sample.stats.experts_touched for sample in samples),
    }


def percentiles(values: list[float]) -> dict[str, float]:
    """By nearest rank."""
    ordered = sorted(values)
    result = {}
    for percent in (50, 90, 99):
        rank = math.ceil(len(ordered) * percent / 100)
        result[f"p{percent}"] = ordered[rank - 1]
    return result
