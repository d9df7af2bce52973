"""The figures as a bar chart, in the format that the file's suffix names."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.versus_sglang.figures import DEFAULT, SGLANG, UNPACKED, Figures, Row

SUFFIXES = (".svg", ".png")
BAR = 0.28  # a bar's thickness, where workloads are 1 apart
# Text stays text, and equal figures give equal files.
SVG = {"svg.fonttype": "none", "svg.hashsalt": "demask"}


def draw(figures: Figures, path: Path) -> None:
    rows, places = figures.simultaneous, range(len(figures.simultaneous))
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    series = [
        (SGLANG, f"SGLang {figures.versions['SGLang']['sglang']}, alone", "#a3aab5"),
        (UNPACKED, f"demask {UNPACKED}", "#93b4f5"),
        (DEFAULT, "demask", "#2563eb"),
    ]
    for number, (contender, label, color) in enumerate(series):
        centers = [place + (number - 1) * BAR for place in places]
        rates = [row.timings[contender].rate for row in rows]
        bars = axes.barh(centers, rates, BAR, color=color, label=label)
        axes.bar_label(bars, [_label(row, contender) for row in rows], padding=4, fontsize=9)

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


def _label(row: Row, contender: str) -> str:
    rate = f"{row.timings[contender].rate:,.0f}"
    if contender == SGLANG:
        return rate
    return f"{rate} ({row.ratio(contender):.2f}\N{MULTIPLICATION SIGN})"
