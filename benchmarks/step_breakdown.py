"""Where the time of a step goes, and how much GPU memory the engine takes."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import click
import torch
from torch.profiler import ProfilerActivity

from benchmarks.cases import CASES, Case
from benchmarks.in_process import Bench
from benchmarks.tables import table
from demask_common.settings import Settings
from demask_launcher.flags import flags
from demask_launcher.load import Workload
from demask_shard.engine.local_front import LocalFront
from demask_shard.engine.options import EngineOptions

MEASURED_STEPS = 24  # These are whole blocks, so the steps that store a finished block count too.
LONG_PROMPT = 10_000  # tokens. The reading of such a prompt gets a column of its own.
PARTS = {  # by fragments of the kernels' names
    "Expert products": ("_expert_product",),
    # A head's product counts here unless it is fused, as it is in greedy steps of over 32 rows.
    "Dense products": ("_dense_product", "_gate", "nvjet", "gemm"),
    "Attention": ("_attend", "_merge_splits", "_list_query_tiles", "_list_tasks"),
    "Fused head, and sampling": ("_slice", "_merge_summaries", "_row_entropy", "_logits"),
    "Norms and sums over experts": ("_add_rms_norm", "_feed_forwards"),
    "Rounding to FP8": ("_round_rows",),
    "Routing": ("_route",),
    "Rotary and KV write": ("_rotate_and_store",),
    "Copies and the rest": ("",),
}


def start_requests(bench: Bench, case: Case, workload: Workload) -> None:
    bench.replace_requests(workload.requests, workload.prompt_tokens, Settings(**case.settings))


def take_steps(bench: Bench) -> None:
    for _ in range(MEASURED_STEPS):
        bench.step()


def milliseconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def receive_slowly(front: LocalFront, wait: bool) -> list[Any]:
    time.sleep(0.0002)
    messages, front.inbox = front.inbox, []
    return messages


def milliseconds_by_kernel(work: Callable[[], None]) -> dict[str, float]:
    """Kernels overlap, so each is charged from the end of the one before it.

    The exception is when the GPU was idle between them.
    """
    # Every poll of the GPU would be an event, and they would fill the profiler's buffers.
    with (
        patch.object(LocalFront, "receive", receive_slowly),
        torch.profiler.profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profile,
    ):
        work()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    costs: dict[str, float] = defaultdict(float)
    last_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        start, end = event.time_range.start, event.time_range.end  # microseconds
        costs[event.name] += (end - (last_end if start < last_end + 5 else start)) / 1000
        last_end = end
    return costs


def break_down(work: Callable[[], None], whole: float, repeats: int) -> dict[str, str]:
    """Profiles the same work that took `whole` milliseconds, and divides it by `repeats`."""
    times = dict.fromkeys(PARTS, 0.0)
    for kernel, cost in milliseconds_by_kernel(work).items():
        part = next(part for part, names in PARTS.items() if any(name in kernel for name in names))
        times[part] += cost
    times |= {"GPU idle": whole - sum(times.values()), "Whole": whole}
    return {part: f"{total / repeats:.2f}" for part, total in times.items()}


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


def report(bench: Bench, case: Case) -> None:
    # Once the profiler has started, it takes memory and slows every launch of a graph for good.
    first_blocks, steps = {}, {}
    for workload in case.workloads:
        sampled = replace(Settings(**case.settings), temperature=1.0)  # It takes the most memory.
        bench.replace_requests(workload.requests, workload.prompt_tokens, sampled)
        first_blocks[workload] = milliseconds(partial(start_requests, bench, case, workload))
        steps[workload] = milliseconds(partial(take_steps, bench))
    memory = memory_in_use(bench)

    columns = {}
    for workload in case.workloads:
        name = f"{workload.requests} x {workload.prompt_tokens:,}"
        start = partial(start_requests, bench, case, workload)
        if workload.prompt_tokens >= LONG_PROMPT:
            columns[f"{name}, first block"] = break_down(start, first_blocks[workload], repeats=1)
        else:
            start()
        columns[name] = break_down(partial(take_steps, bench), steps[workload], MEASURED_STEPS)
        columns[name]["Experts per layer, last step"] = f"{bench.engine.runner.experts_touched:.0f}"
    parts = columns[name]
    print(
        table(
            [
                {"ms": part} | {name: cells.get(part, "") for name, cells in columns.items()}
                for part in parts
            ]
        )
    )
    print(f"\n{memory}")


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(CASES)), default="llada2-mini")
@flags(EngineOptions, only=("quantization", "pack_weights"))
def main(name: str, **options: Any) -> None:
    case = CASES[name]
    report(Bench(case.shape, context_length=case.context_length, **options), case)


if __name__ == "__main__":
    main()
