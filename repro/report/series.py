"""A table's runs as lines in a plot. Colour tells rows apart, and dashes implementations."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from repro.data.split import Array
from repro.report.comparison import Cell, Comparison
from repro.report.pictures import COLOURS
from repro.report.style import cycled, legend_below, shortened
from repro.runs.implementations import title_of

type Dashes = Literal["-", "--", ":", "-."]
_DASHES: tuple[Dashes, ...] = ("-", "--", ":", "-.")
type Curve = tuple[Sequence[float] | Array, Sequence[float] | Array]  # x and y


class Series(NamedTuple):
    """One implementation's seeds of one row."""

    row: str  # as a legend names it
    source: str
    cell: Cell
    colour: str
    dashes: Dashes

    def draw(self, axes: Axes, curves: Sequence[Curve], marker: str = "") -> None:
        """The mean of the seeds' `curves`, in a band from the lowest seed to the highest."""
        by_x: dict[float, list[float]] = {}
        for xs, ys in curves:
            for x, y in zip(xs, ys, strict=True):
                by_x.setdefault(x, []).append(y)
        if not by_x:
            return
        steps = sorted(by_x)
        mean, low, high = ([of(by_x[x]) for x in steps] for of in (np.mean, np.min, np.max))
        axes.plot(steps, mean, color=self.colour, linestyle=self.dashes, marker=marker)
        if len(curves) > 1:
            axes.fill_between(steps, low, high, color=self.colour, alpha=0.15, linewidth=0)


def all_series(comparison: Comparison) -> list[Series]:
    return [
        Series(
            shortened(comparison.label(line)),
            title_of(impl),
            cell,
            cycled(COLOURS, line_number),
            cycled(_DASHES, impl_number),
        )
        for line_number, line in enumerate(comparison.lines)
        for impl_number, (impl, cell) in enumerate(line.cells.items())
        if cell.runs
    ]


def add_legend(figure: Figure, drawn: Sequence[Series]) -> None:
    rows = {series.row: Line2D([], [], color=series.colour) for series in drawn}
    sources = {
        series.source: Line2D([], [], color="black", linestyle=series.dashes) for series in drawn
    }
    legend_below(figure, [*rows.items(), *sources.items()])
