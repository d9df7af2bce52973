"""The figures as a bar chart, in the format that the file's suffix names."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.versus_sglang.figures import Figures

BAR = 0.4  # a bar's thickness, where workloads are 1 apart
# Text stays text, and equal figures give equal files.
SVG = {"svg.fonttype": "none", "svg.hashsalt": "demask"}


def draw(figures: Figures, path: Path) -> None:
    rows, places = figures.rows, range(len(figures.rows))
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()

    ours = [row.demask.rate for row in rows]
    bars = axes.barh(
        [place - BAR / 2 for place in places],
        ours,
        BAR,
        color="#2563eb",
        label="demask, with its router",
    )
    axes.bar_label(
        bars,
        [f"{row.demask.rate:,.0f} ({row.ratio:.2f}\N{MULTIPLICATION SIGN})" for row in rows],
        padding=4,
    )

    theirs = [row.sglang.rate for row in rows]
    name = f"SGLang {figures.versions['SGLang']['sglang']}, alone"
    bars = axes.barh(
        [place + BAR / 2 for place in places], theirs, BAR, color="#a3aab5", label=name
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)

    workloads = [
        f"{row.requests} request{'s' * (row.requests > 1)}, prompt {row.prompt_tokens:,}"
        for row in rows
    ]
    axes.set_yticks(places, workloads)
    axes.invert_yaxis()
    axes.margins(x=0.22, y=0.02)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.suptitle(
        f"Tokens/s at LLaDA2.0-mini's shape on random weights, one {figures.gpu}", fontsize=11
    )
    with rc_context(SVG):
        figure.savefig(path, metadata={"Date": None})
