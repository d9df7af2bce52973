"""The figures as Markdown."""

from benchmarks.tables import table
from benchmarks.throughput import spread
from benchmarks.versus_sglang.figures import Figures, Row


def tables(figures: Figures) -> str:
    versions = [
        f"- {engine}: " + ", ".join(f"{package} {version}" for package, version in packages.items())
        for engine, packages in figures.versions.items()
    ]
    parts = [
        table([_workload(row) | cells(row) for row in figures.rows])
        for cells in (_speeds, _details)
    ]
    return "\n\n".join([*parts, f"On one {figures.gpu}, with:", "\n".join(versions)])


def _workload(row: Row) -> dict[str, str]:
    return {"Requests": f"{row.requests}", "Prompt": f"{row.prompt_tokens:,}"}


def _speeds(row: Row) -> dict[str, str]:
    experts = f"{row.demask.experts_touched:.0f} / {row.sglang.experts_touched:.0f}"
    shares = f"{row.demask.rate / row.limit:.0%} / {row.sglang.rate / row.limit:.0%}"
    return {
        "demask, tokens/s": f"{row.demask.rate:,.0f}",
        "SGLang, tokens/s": f"{row.sglang.rate:,.0f}",
        "Ratio": f"{row.ratio:.2f}",
        "Experts per layer, demask / SGLang": experts,
        "Limit, tokens/s": f"{round(row.limit, -1):,.0f}",
        "Share of it, demask / SGLang": shares,
    }


def _details(row: Row) -> dict[str, str]:
    return {
        "demask's range": spread(row.demask.rates),
        "SGLang's range": spread(row.sglang.rates),
        "demask's first block, ms": f"{row.first_block_ms:,.0f}",
        "demask's ms per step": f"{row.ms_per_step:.1f}",
    }
