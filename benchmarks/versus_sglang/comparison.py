"""Runs the workloads on one engine and then on the other, so that each has the card to itself."""

from importlib.metadata import version

import torch

from benchmarks.throughput import BLOCK_LENGTH, SHAPE, STEPS, WORKLOADS, measure_workloads
from benchmarks.versus_sglang.figures import Figures, Row, Timing
from benchmarks.versus_sglang.limit import limit
from benchmarks.versus_sglang.peer.launch import Environment
from benchmarks.versus_sglang.peer.plan import Load, Plan

PLAN = Plan(
    shape=SHAPE,
    steps=STEPS,
    block_length=BLOCK_LENGTH,
    loads=[
        Load(each.requests, each.prompt_tokens, each.max_tokens, each.runs) for each in WORKLOADS
    ],
)


def compare(sglang: Environment) -> Figures:
    versions = {
        "demask": {package: version(package) for package in ("torch", "triton", "grpcio")},
        "SGLang": sglang.versions(),  # first, so that a missing SGLang costs no wait
    }
    rows = []
    for workload, result, theirs in zip(
        WORKLOADS, measure_workloads(WORKLOADS), sglang.measure(PLAN), strict=True
    ):
        ours = Timing(result["tokens_per_second_by_run"], result["experts_touched"])
        rows.append(
            Row(
                requests=workload.requests,
                prompt_tokens=workload.prompt_tokens,
                demask=ours,
                sglang=theirs,
                limit=limit(workload, min(ours.experts_touched, theirs.experts_touched)),
                first_block_ms=result["first_block_ms"]["p50"],
                ms_per_step=result["ms_per_step"],
            )
        )
    return Figures(torch.cuda.get_device_name(), versions, rows)
