"""The command: measure both engines, save the figures, print the tables and draw the chart."""

from pathlib import Path

import click
from pydantic import ValidationError

from benchmarks.versus_sglang.chart import SUFFIXES, draw
from benchmarks.versus_sglang.comparison import compare
from benchmarks.versus_sglang.figures import Figures
from benchmarks.versus_sglang.peer.launch import Environment
from benchmarks.versus_sglang.tables import tables

DOCS = Path(__file__).parents[2] / "docs"
FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.option("--sglang-python", help="The Python that has SGLang 0.5.17. Default: this one.")
@click.option("--sglang-path", help="Folders to put first on that Python's PYTHONPATH.")
@click.option(
    "--figures",
    "saved",
    type=FILE,
    default=DOCS / "throughput.json",
    help="Where the figures are kept.",
)
@click.option(
    "--chart", type=FILE, default=DOCS / "throughput.svg", help="Where to draw the chart."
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
    # Measuring takes minutes, so a path that cannot take its results is refused first.
    for path in (saved, chart):
        if not path.parent.is_dir():
            raise click.UsageError(f"there is no folder {path.parent}")
    if chart.suffix not in SUFFIXES:
        raise click.UsageError(f"--chart must end in one of {', '.join(SUFFIXES)}")

    if not redraw:
        compare(Environment(sglang_python, sglang_path)).save(saved)
    figures = _load(saved)
    print(tables(figures))
    draw(figures, chart)


def _load(saved: Path) -> Figures:
    try:
        return Figures.load(saved)
    except FileNotFoundError:
        raise click.UsageError(f"there is no file {saved}: run without --redraw first") from None
    except ValidationError as error:
        raise click.UsageError(f"{saved} does not hold a comparison: {error}") from None


if __name__ == "__main__":
    main()
