"""Where the time of a step goes, on the workloads of `throughput`, and how much GPU memory the engine takes."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

import click
import torch

from benchmarks.in_process import FIXED, replace_requests, start_engine
from benchmarks.tables import table
from benchmarks.throughput import STEPS, WORKLOADS
from demask_launcher.load import Workload
from demask_shard.engine.engine import EndedStep, Engine

MEASURED_STEPS = 3 * STEPS  # whole blocks, so that one step in STEPS also stores a finished block
PARTS = {  # by pieces of the kernels' names
    "Expert products": ("_multiply",),
    "Dense products (cuBLAS)": ("nvjet", "gemm", "splitK"),
    "Head": ("_summarize", "_merge"),
    "Attention": ("_attend", "_join_parts", "_divide"),
    "Norms and sums over experts": ("_add_rms_norm",),
    "Routing": ("_route",),
    "Rotary and KV write": ("_rotate_and_store",),
    "Copies and the rest": ("",),
}


def take_steps(engine: Engine, polling: bool) -> None:
    ended = EndedStep([])
    for _ in range(MEASURED_STEPS):  # in a rank's order
        engine.begin_step()
        engine.report(ended)
        while polling and engine.runner.busy:
            pass
        ended = engine.end_step()


def milliseconds_per_step(engine: Engine, workload: Workload) -> float:
    replace_requests(engine, workload.requests, workload.prompt_tokens)
    began = time.perf_counter()
    take_steps(engine, polling=True)
    return 1000 * (time.perf_counter() - began) / MEASURED_STEPS


def milliseconds_by_part(events: list[Any]) -> dict[str, float]:
    """Kernels overlap, so each is charged from the end of the one before it, unless the GPU was idle between them."""
    costs: dict[str, float] = defaultdict(float)
    last_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        part = next(part for part, names in PARTS.items() if any(name in event.name for name in names))
        start, end = event.time_range.start, event.time_range.end  # microseconds
        costs[part] += (end - (last_end if start < last_end + 5 else start)) / 1000 / MEASURED_STEPS
        last_end = end
    return costs


def break_down(engine: Engine, workload: Workload, whole: float) -> dict[str, str]:
    """Profiles the same steps that took `whole` milliseconds each."""
    replace_requests(engine, workload.requests, workload.prompt_tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        take_steps(engine, polling=False)  # or every poll would be an event
    costs = milliseconds_by_part([event for event in profile.events() if event.device_type.name == "CUDA"])

    experts = engine.runner.model.expert_load[:, :-1].count_nonzero(dim=1)
    times = {part: costs[part] for part in PARTS} | {"GPU idle": whole - sum(costs.values()), "Whole step": whole}
    cells = {part: f"{milliseconds:.2f}" for part, milliseconds in times.items()}
    return cells | {"Experts per layer, last step": f"{experts[experts > 0].float().mean():.0f}"}


def memory_in_use(engine: Engine) -> str:
    """Of the whole card, so that the CUDA context and the graphs count. torch keeps what it has once allocated."""
    free, total = torch.cuda.mem_get_info()
    weights, cache = engine.runner.model.weights.nbytes, engine.runner.cache.kv.nbytes
    rest = total - free - weights - cache
    return f"GPU memory, GB: weights {weights / 1e9:.2f}, KV pages {cache / 1e9:.2f}, all else {rest / 1e9:.2f}"


@click.command()
@click.option("--quantization", default="none")
def main(quantization: str) -> None:
    engine = start_engine(quantization=quantization)
    for workload in WORKLOADS:  # sampling takes the most memory
        replace_requests(engine, workload.requests, workload.prompt_tokens, replace(FIXED, temperature=1.0))
    # Once the profiler has started, it takes memory and slows every launch of a graph for good.
    wholes, memory = {each: milliseconds_per_step(engine, each) for each in WORKLOADS}, memory_in_use(engine)
    columns = {f"{each.requests} x {each.prompt_tokens:,}": break_down(engine, each, ms) for each, ms in wholes.items()}
    parts = next(iter(columns.values()))
    print(table([{"ms": part} | {name: cells[part] for name, cells in columns.items()} for part in parts]))
    print(f"\n{memory}")


if __name__ == "__main__":
    main()
