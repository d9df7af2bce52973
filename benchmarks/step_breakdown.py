"""Where the time of a step goes, and how much GPU memory the engine takes.

The workloads are those of `throughput`.
"""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import click
import torch
from torch.profiler import ProfilerActivity

from benchmarks.in_process import FIXED, Bench
from benchmarks.tables import table
from benchmarks.throughput import STEPS, WORKLOADS
from demask_launcher.load import Workload
from demask_shard.engine.local_front import LocalFront

MEASURED_STEPS = 3 * STEPS  # whole blocks, so that one step in STEPS also stores a finished block
PARTS = {  # by fragments of the kernels' names
    "Expert products": ("_expert_product",),
    "Dense products (cuBLAS)": ("nvjet", "gemm", "splitK"),
    "Head": ("_reduce_slice", "_merge_greedy_slices"),
    "Attention": ("_attend", "_merge_splits", "_list_query_tiles", "_list_tasks"),
    "Norms and sums over experts": ("_add_rms_norm",),
    "Routing": ("_route",),
    "Rotary and KV write": ("_rotate_and_store",),
    "Copies and the rest": ("",),
}


def take_steps(bench: Bench) -> None:
    for _ in range(MEASURED_STEPS):
        bench.step()


def milliseconds_per_step(bench: Bench, workload: Workload) -> float:
    bench.replace_requests(workload.requests, workload.prompt_tokens)
    began = time.perf_counter()
    take_steps(bench)
    return 1000 * (time.perf_counter() - began) / MEASURED_STEPS


def receive_slowly(front: LocalFront, wait: bool) -> list[Any]:
    time.sleep(0.0002)
    return []


def milliseconds_by_part(events: list[Any]) -> dict[str, float]:
    """Kernels overlap, so each is charged from the end of the one before it.

    The exception is when the GPU was idle between them.
    """
    costs: dict[str, float] = defaultdict(float)
    last_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        part = next(
            part for part, names in PARTS.items() if any(name in event.name for name in names)
        )
        start, end = event.time_range.start, event.time_range.end  # microseconds
        costs[part] += (end - (last_end if start < last_end + 5 else start)) / 1000 / MEASURED_STEPS
        last_end = end
    return costs


def break_down(bench: Bench, workload: Workload, whole: float) -> dict[str, str]:
    """Profiles the same steps that took `whole` milliseconds each."""
    bench.replace_requests(workload.requests, workload.prompt_tokens)
    # Every poll of the GPU would be an event, and they would fill the profiler's buffers.
    slow_polling = patch.object(LocalFront, "receive", receive_slowly)
    with (
        slow_polling,
        torch.profiler.profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profile,
    ):
        take_steps(bench)
    costs = milliseconds_by_part(
        [event for event in profile.events() if event.device_type.name == "CUDA"]
    )

    experts = bench.loaded.model.expert_load[:, :-1].count_nonzero(dim=1)
    times = {part: costs[part] for part in PARTS} | {
        "GPU idle": whole - sum(costs.values()),
        "Whole step": whole,
    }
    cells = {part: f"{milliseconds:.2f}" for part, milliseconds in times.items()}
    return cells | {"Experts per layer, last step": f"{experts[experts > 0].float().mean():.0f}"}


def memory_in_use(bench: Bench) -> str:
    """Measures the whole card, so that the CUDA context and the graphs count.

    torch keeps what it has once allocated.
    """
    free, total = torch.cuda.mem_get_info()
    weights = bench.loaded.weight_bytes
    cache = sum(kv.nbytes for kv in bench.engine.runner.cache.kv)
    rest = total - free - weights - cache
    return (
        f"GPU memory, GB: weights {weights / 1e9:.2f}, KV pages {cache / 1e9:.2f}, "
        f"all else {rest / 1e9:.2f}"
    )


@click.command()
@click.option("--quantization", default="none")
def main(quantization: str) -> None:
    bench = Bench(quantization=quantization)
    for workload in WORKLOADS:  # sampling takes the most memory
        bench.replace_requests(
            workload.requests, workload.prompt_tokens, replace(FIXED, temperature=1.0)
        )
    # Once the profiler has started, it takes memory and slows every launch of a graph for good.
    wholes = {each: milliseconds_per_step(bench, each) for each in WORKLOADS}
    memory = memory_in_use(bench)
    columns = {
        f"{each.requests} x {each.prompt_tokens:,}": break_down(bench, each, ms)
        for each, ms in wholes.items()
    }
    parts = next(iter(columns.values()))
    print(
        table(
            [
                {"ms": part} | {name: cells[part] for name, cells in columns.items()}
                for part in parts
            ]
        )
    )
    print(f"\n{memory}")


if __name__ == "__main__":
    main()
