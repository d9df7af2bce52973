"""The command: measure both engines, save the figures, print the tables and draw the chart."""

from pathlib import Path

import click

from benchmarks.versus_sglang.chart import draw
from benchmarks.versus_sglang.comparison import compare
from benchmarks.versus_sglang.figures import Figures
from benchmarks.versus_sglang.peer.launch import Environment
from benchmarks.versus_sglang.tables import tables

DOCS = Path(__file__).parents[2] / "docs"


@click.command()
@click.option("--sglang-python", help="The Python that has SGLang 0.5.17. Default: this one.")
@click.option("--sglang-path", help="Folders to put first on that Python's PYTHONPATH.")
@click.option(
    "--figures",
    "saved",
    type=Path,
    default=DOCS / "throughput.json",
    help="Where the figures are kept.",
)
@click.option(
    "--chart", type=Path, default=DOCS / "throughput.svg", help="Where to draw the chart."
)
@click.option(
    "--redraw",
    is_flag=True,
    help="Use the figures that are kept; this needs neither a GPU nor SGLang.",
)
def main(
    sglang_python: str | None, sglang_path: str | None, saved: Path, chart: Path, redraw: bool
) -> None:
    """Measures demask through its router, then SGLang alone, on one GPU of 48 GB or more."""
    if redraw and not saved.exists():
        raise click.UsageError(f"there are no figures in {saved}: run without --redraw first")
    if not redraw:
        compare(Environment(sglang_python, sglang_path)).save(saved)
    figures = Figures.load(saved)
    print(tables(figures))
    draw(figures, chart)


if __name__ == "__main__":
    main()
