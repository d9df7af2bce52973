"""Loads a router with prompts, and measures what comes back."""

import asyncio
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from demask import AsyncClient, Prompt
from demask.v1 import inference_pb2 as pb
from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int = option(
        8, "Requests per run. With --input, the default is all its lines.", low=1, high=1_000_000
    )
    concurrency: int | None = option(None, "Most requests in flight. Default: no limit.", low=1)
    rate: float | None = option(
        None, "Mean arrivals per second, at random times. Default: all at once.", low=0.001
    )
    prompt_tokens: int = option(256, "Length of each random prompt.", low=1, high=1_000_000)
    max_tokens: int = option(256, "Length of each answer. With --input, the most.", low=1)
    runs: int = option(3, "Measured runs.", low=1)
    warmup_runs: int = option(1, "Runs before those.", low=0)


class Call(NamedTuple):
    prompt: Prompt
    options: dict[str, Any]


class Sample(NamedTuple):
    """One request, timed at the client."""

    first_block_seconds: float
    seconds: float
    tokens: int
    stats: pb.Stats


async def time_request(
    client: AsyncClient, prompt: list[int], max_tokens: int, settings: dict[str, Any]
) -> Sample:
    """The answer has exactly `max_tokens` tokens."""
    options = settings | {"max_tokens": max_tokens, "ignore_eos": True}
    return await _time_call(client, Call(prompt, options))


async def _time_call(client: AsyncClient, call: Call) -> Sample:
    began = time.perf_counter()
    events = client.stream(call.prompt, **call.options)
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
    """Sends random prompts. Without a seed they never repeat, so no cache can help."""
    model = await client.model_info(model=model_name)
    refused_ids = set(model.reserved_token_ids)
    if model.HasField("mask_id"):
        refused_ids.add(model.mask_id)
    token_ids = [token_id for token_id in range(model.vocab_size) if token_id not in refused_ids]
    prompts = random.Random(seed)
    options = settings | {
        "model": model_name,
        "max_tokens": workload.max_tokens,
        "ignore_eos": True,
    }

    def next_calls() -> list[Call]:
        length = workload.prompt_tokens
        return [
            Call(prompts.choices(token_ids, k=length), options) for _ in range(workload.requests)
        ]

    figures = await measure_calls(client, workload, next_calls)
    return {"model": model.name, **vars(workload), "settings": settings, **figures}


async def measure_calls(
    client: AsyncClient, workload: Workload, next_calls: Callable[[], list[Call]]
) -> dict[str, Any]:
    """Tokens/s is the median over runs; the rest pools the requests of all runs."""
    slots = asyncio.Semaphore(workload.concurrency or workload.requests)
    chance = random.Random(0)  # Two servers then meet the same arrivals.

    async def send(call: Call, arrival: float) -> Sample:
        if arrival:
            await asyncio.sleep(arrival)
        async with slots:
            return await _time_call(client, call)

    samples: list[Sample] = []
    rates = []
    for run in range(workload.warmup_runs + workload.runs):
        calls = next_calls()
        arrivals = arrival_times(len(calls), workload.rate, chance)
        began = time.perf_counter()
        results = await asyncio.gather(*map(send, calls, arrivals))
        if run >= workload.warmup_runs:
            rates.append(sum(sample.tokens for sample in results) / (time.perf_counter() - began))
            samples += results

    return {
        "tokens_per_second": statistics.median(rates),
        "tokens_per_second_by_run": rates,
        **summarize(samples),
    }


def arrival_times(count: int, rate: float | None, chance: random.Random) -> list[float]:
    """The seconds of a Poisson process, from the first arrival on."""
    gaps = [chance.expovariate(rate) if rate else 0.0 for _ in range(count - 1)]
    return list(itertools.accumulate(gaps, initial=0.0))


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
