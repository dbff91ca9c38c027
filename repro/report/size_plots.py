"""Which objects the proposals find: recall by size, and which level finds which size."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from repro.metrics.by_size import SIDE_EDGES, RecallBySize
from repro.report.pictures import COLOURS
from repro.report.series import Series, add_legend
from repro.report.style import cycled, legend_below, panels

_BIN_NAMES = [
    f"<{SIDE_EDGES[0]}",
    *(f"{low}-{high}" for low, high in pairwise(SIDE_EDGES)),
    f"≥{SIDE_EDGES[-1]}",
]
_SIZE = "square root of the object's area, in pixels"


def recall_by_size(all_series: Sequence[Series]) -> Figure | None:
    drawn = [series for series in all_series if _seeds(series)]
    if not drawn:
        return None
    objects = _seeds(drawn[0])[0].objects
    bins = _filled_bins(objects)
    figure, [axes] = panels(1, 1, (6, 4.6))
    for series in drawn:
        curves = [(bins, [seed.recall[index] for index in bins]) for seed in _seeds(series)]
        series.draw(axes, curves, marker=".")
    axes.set_xticks(bins, [f"{_BIN_NAMES[index]}\n({objects[index]:,})" for index in bins])
    axes.set(xlabel=f"{_SIZE} (number of objects)", ylabel="AR1000", ylim=(0, None))
    add_legend(figure, drawn)
    return figure


def recall_by_level(all_series: Sequence[Series]) -> Figure | None:
    """A panel for each row and implementation that has recorded its proposals' levels."""
    drawn = [series for series in all_series if any(seed.by_level for seed in _seeds(series))]
    if not drawn:
        return None
    figure, all_axes = panels(len(drawn), 3, (3.8, 3.2))
    all_levels: set[int] = set()
    for series, axes in zip(drawn, all_axes, strict=True):
        all_levels.update(_stack_levels(axes, [seed for seed in _seeds(series) if seed.by_level]))
        axes.set(title=f"{series.row}, {series.source}", xlabel=_SIZE, ylabel="AR1000")
    highest = max(axes.get_ylim()[1] for axes in all_axes)
    for axes in all_axes:
        axes.set_ylim(0, highest)
    entries = [(f"level {level}", Patch(color=_colour(level))) for level in sorted(all_levels)]
    legend_below(figure, entries, columns=5)
    return figure


def _stack_levels(axes: Axes, seeds: Sequence[RecallBySize]) -> list[int]:
    """Draws each level's part of the recall, as the mean over seeds, and returns the levels."""
    bins = _filled_bins(seeds[0].objects)
    levels = sorted({level for seed in seeds for level in seed.by_level})
    nothing = [0.0] * len(_BIN_NAMES)
    below = np.zeros(len(bins))
    for level in levels:
        parts = np.array([seed.by_level.get(level, nothing) for seed in seeds])
        heights = parts.mean(axis=0)[bins]
        axes.bar(bins, heights, bottom=below, color=_colour(level))
        below = below + heights
    axes.use_sticky_edges = False  # or the foot of an empty bar would cut off the margin above
    axes.set_xticks(bins, [_BIN_NAMES[index] for index in bins], rotation=40, fontsize="small")
    return levels


def _seeds(series: Series) -> list[RecallBySize]:
    return [summary.by_size for summary in series.cell.summaries.values() if summary.by_size]


def _filled_bins(objects: Sequence[int]) -> list[int]:
    return [index for index, count in enumerate(objects) if count]


def _colour(level: int) -> str:
    return cycled(COLOURS, level - 2)
