"""The figures as Markdown."""

from benchmarks.tables import table
from benchmarks.throughput import spread
from benchmarks.versus_sglang.figures import DEFAULT, FP8, SGLANG, UNPACKED, Figures, Row


def tables(figures: Figures) -> str:
    parts = [
        table([_speeds(row) for row in figures.simultaneous]),
        table([_details(row) for row in figures.simultaneous]),
        table([_latencies(row) for row in figures.staggered]),
    ]
    versions = [
        f"- {engine}: " + ", ".join(f"{package} {version}" for package, version in packages.items())
        for engine, packages in figures.versions.items()
    ]
    return "\n\n".join([*parts, f"On one {figures.gpu}, with:", "\n".join(versions)])


def _workload(row: Row) -> dict[str, str]:
    return {"Requests": f"{row.requests}", "Prompt": f"{row.prompt_tokens:,}"}


def _speeds(row: Row) -> dict[str, str]:
    cells = _workload(row) | {SGLANG: f"{row.timings[SGLANG].rate:,.0f}"}
    for name in (DEFAULT, UNPACKED, FP8):
        cells[name] = (
            f"{row.timings[name].rate:,.0f} ({row.ratio(name):.2f}\N{MULTIPLICATION SIGN})"
        )
    return cells


def _details(row: Row) -> dict[str, str]:
    ours, theirs = row.timings[DEFAULT], row.timings[SGLANG]
    experts = f"{ours.experts_touched:.0f} / {theirs.experts_touched:.0f}"
    return _workload(row) | {
        "demask's range": spread(ours.rates),
        "SGLang's range": spread(theirs.rates),
        "Experts per layer, demask / SGLang": experts,
    }


def _latencies(row: Row) -> dict[str, str]:
    cells = _workload(row) | {"Arrivals per second": f"{row.arrivals_per_second:g}"}
    for name in (SGLANG, DEFAULT, UNPACKED, FP8):
        cells[f"{name}, ms"] = f"{row.timings[name].latency_ms:,.0f}"
    return cells
