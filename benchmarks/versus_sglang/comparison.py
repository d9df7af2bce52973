"""Runs the workloads on one contender after another, so that each has the card to itself."""

import asyncio
from importlib.metadata import version
from typing import Any

import torch

from benchmarks.cases import BLOCK_LENGTH, SHAPE, STEPS
from benchmarks.versus_sglang.figures import DEFAULT, FP8, SGLANG, UNPACKED, Figures, Row, Timing
from benchmarks.versus_sglang.loads import COMPARED, load_of
from benchmarks.versus_sglang.ours import time_loads
from benchmarks.versus_sglang.peer.launch import Environment
from benchmarks.versus_sglang.peer.plan import Load, Plan
from demask_launcher.child import serving

FLAGS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    UNPACKED: {"pack_weights": False},
    FP8: {"quantization": "fp8"},
}


def compare(sglang: Environment) -> Figures:
    versions = {
        "demask": {package: version(package) for package in ("torch", "triton", "grpcio")},
        "SGLang": sglang.versions(),  # first, so that a missing SGLang costs no wait
    }
    loads = [load_of(workload) for workload in COMPARED]
    timings = {}
    for name, flags in FLAGS.items():
        timings[name] = _time_demask(loads, flags)
        print(f"{name}: {timings[name]}", flush=True)  # A later failure should not lose these.
    timings[SGLANG] = _time_sglang(sglang, loads)
    return Figures(torch.cuda.get_device_name(), versions, _rows_of(timings))


def _rows_of(timings: dict[str, list[Timing]]) -> list[Row]:
    rows = []
    for number, workload in enumerate(COMPARED):
        by_contender = {name: each[number] for name, each in timings.items()}
        rows.append(Row(workload.requests, workload.prompt_tokens, workload.rate, by_contender))
    return rows


def _time_demask(loads: list[Load], flags: dict[str, Any]) -> list[Timing]:
    with serving(model=SHAPE, load_format="random", device="cuda", **flags) as address:
        return asyncio.run(time_loads(address, loads))


def _time_sglang(sglang: Environment, loads: list[Load]) -> list[Timing]:
    """The last load is the staggered one. For that, SGLang gets the better of its schedulers."""
    plan = Plan(SHAPE, STEPS, BLOCK_LENGTH, loads)
    *simultaneous, staggered = sglang.measure(plan)
    [other] = sglang.measure(plan._replace(loads=loads[-1:], first_done_first_out=True))
    return [*simultaneous, min(staggered, other, key=lambda timing: timing.latency_ms)]
