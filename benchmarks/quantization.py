"""The workloads of `throughput` with experts in 16, 12 and 8 bits. All get the same prompts."""

from dataclasses import replace
from typing import Any

from benchmarks.tables import table
from benchmarks.throughput import WORKLOADS, measure_workloads
from demask_launcher.load import Workload

FORMATS: dict[str, dict[str, Any]] = {
    "Unpacked": {"pack_weights": False},
    "Packed": {"pack_weights": True},
    "fp8": {"quantization": "fp8"},
}
WITH_A_LONG_PROMPT = [*WORKLOADS, Workload(requests=1, prompt_tokens=30_000)]


def main() -> None:
    workloads = [replace(workload, runs=3) for workload in WITH_A_LONG_PROMPT]
    results = [measure_workloads(workloads, repeatable=True, **flags) for flags in FORMATS.values()]
    rows = []
    for workload, *by_format in zip(workloads, *results, strict=True):
        row = {"Requests x prompt": f"{workload.requests} x {workload.prompt_tokens:,}"}
        baseline = by_format[0]["tokens_per_second"]
        for name, result in zip(FORMATS, by_format, strict=True):
            rate = result["tokens_per_second"]
            row[f"{name}, tokens/s"] = f"{rate:,.0f} ({rate / baseline:.2f})"
        experts = [f"{result['experts_touched']:.0f}" for result in by_format]
        rows.append(row | {"Experts per layer": " / ".join(experts)})
    print(table(rows))


if __name__ == "__main__":
    main()
