"""The table and the chart of a sweep."""

from collections import defaultdict
from collections.abc import Sequence

from demask_launcher.evaluation.grading import share, wilson_interval
from demask_launcher.evaluation.running import Tally

CHART_COLUMNS, CHART_ROWS = 60, 11  # characters
MARGIN = 7  # for the labels of accuracies


class Table:
    """Its widths are known beforehand, so that each row can be printed as its run ends."""

    def __init__(self, labels: Sequence[str], total: int) -> None:
        self._labels = labels
        self._widths = (
            3,
            max(map(len, ["Settings", *labels])),
            len(share(total, total)),
            16,
            11,
            0,
        )

    def heading(self) -> str:
        return self._line("Run", "Settings", "Accuracy", "95% interval", "Tokens/step", "Tokens/s")

    def row(self, index: int, tally: Tally) -> str:
        low, high = wilson_interval(tally.right, tally.total)
        return self._line(
            str(index + 1),
            self._labels[index],
            share(tally.right, tally.total),
            f"{low:.1%} to {high:.1%}",
            "-" if tally.tokens_per_step is None else f"{tally.tokens_per_step:.2f}",
            f"{tally.tokens_per_second:,.0f}",
        )

    def _line(self, *cells: str) -> str:
        return "  ".join(cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))


def chart(tallies: Sequence[Tally]) -> str:
    """Accuracy against speed, with each run's number for its point."""
    accuracies = [tally.right / tally.total for tally in tallies]
    speeds = [tally.tokens_per_second for tally in tallies]
    lowest, fastest = min(*accuracies, 0.9), max(*speeds, 1)
    points: list[dict[int, list[str]]] = [defaultdict(list) for _ in range(CHART_ROWS)]
    for number, (accuracy, speed) in enumerate(zip(accuracies, speeds, strict=True), 1):
        row = round((1 - accuracy) / (1 - lowest) * (CHART_ROWS - 1))
        points[row][round(speed / fastest * CHART_COLUMNS)].append(str(number))

    axis_labels = {0: "100%", CHART_ROWS // 2: f"{(1 + lowest) / 2:.0%}"}
    axis_labels[CHART_ROWS - 1] = f"{lowest:.0%}"
    lines = [
        f"{axis_labels.get(row, ''):>{MARGIN - 2}} |{_plot(numbers)}"
        for row, numbers in enumerate(points)
    ]
    lines.append("+".rjust(MARGIN) + "-" * (CHART_COLUMNS + 1))
    lines.append(" " * MARGIN + "0" + f"{fastest:,.0f} tokens/s".rjust(CHART_COLUMNS))
    return "\n".join(lines)


def _plot(numbers_by_column: dict[int, list[str]]) -> str:
    """Points that would touch are joined by commas, so that none hides another."""
    line = ""
    for column, numbers in sorted(numbers_by_column.items()):
        touches_the_last = line and len(line) >= column
        line = f"{line}," if touches_the_last else line.ljust(column)
        line += ",".join(numbers)
    return line
