"""Anchor sets and their coverage, as plots."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from repro.data.images import read_image
from repro.data.split import Array
from repro.errors import InputError
from repro.metrics.coverage import Placed, grid_for
from repro.model.anchors import cell_anchors
from repro.model.matching import match_anchors
from repro.report.anchor_tables import SetResult
from repro.report.pictures import COLOURS
from repro.report.style import panels, plain_log_axis, shortened, styled
from repro.settings.recipe import Recipe

_LEVELS = range(2, 7)
_COLUMNS = 4
_LINE_COLOURS = COLOURS[:-1]  # the last, yellow, is too faint for a line
_LINE_STYLES = ("-", "--", ":", "-.")
_MOST_DRAWN = 2000  # positive anchors of one level


def first_cell(name: str, recipe: Recipe) -> Figure:
    with styled():
        figure, [axes] = panels(1, 1, (7, 6.5))
        for level in recipe.rpn.levels:
            _draw(axes, cell_anchors(recipe, level), _colour(level))
        axes.autoscale()
        axes.invert_yaxis()
        axes.set(
            aspect="equal", title=f"The first cell's anchors of {name}", xlabel="x", ylabel="y"
        )
        _level_legend(figure, recipe.rpn.levels)
    return figure


def coverage_plots(results: Sequence[SetResult], title: str) -> dict[str, Figure]:
    with styled():
        figures = {
            "best-iou": _best_iou(results),
            "shapes": _shapes(results),
            "levels": _levels(results),
            "positives": _positives(results),
        }
        for figure in figures.values():
            figure.suptitle(title)
    return figures


def _best_iou(results: Sequence[SetResult]) -> Figure:
    """The share of objects that each set covers, at every IoU."""
    figure, [axes] = panels(1, 1, (8, 4.5))
    thresholds = np.linspace(0, 1, 201)
    for result, colour, line_style in zip(results, cycle(_LINE_COLOURS), cycle(_LINE_STYLES)):
        best_iou = np.sort(result.coverage.best_iou)
        covered = 100 - 100 * np.searchsorted(best_iou, thresholds) / len(best_iou)
        label = f" {shortened(result.name)}"  # a legend hides a label that starts with "_"
        axes.plot(thresholds, covered, label=label, color=colour, linestyle=line_style)
    axes.set(
        xlabel="IoU",
        ylabel="% of objects with an anchor at least this good",
        xlim=(0, 1),
        ylim=(0, 101),
    )
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _shapes(results: Sequence[SetResult]) -> Figure:
    """Each set's anchors over the objects, by width and height."""
    figure, all_axes = panels(len(results), _COLUMNS, (3.1, 3.1))
    edges = np.geomspace(2, 2048, 51)
    for result, axes in zip(results, all_axes, strict=True):
        widths, heights = _sides(result.placed.boxes).clip(edges[0], edges[-1]).T
        counts, _, _ = np.histogram2d(heights, widths, [edges, edges])
        shades = np.sqrt(counts)
        axes.pcolormesh(
            edges, edges, shades, cmap="Greys", vmax=1.5 * shades.max(), rasterized=True
        )
        for level in result.recipe.rpn.levels:
            widths, heights = _sides(cell_anchors(result.recipe, level)).T
            axes.scatter(widths, heights, s=28, color=_colour(level), edgecolor="white")
        plain_log_axis(axes, "x", base=4)
        plain_log_axis(axes, "y", base=4)
        axes.set(title=shortened(result.name), aspect="equal")
    figure.supxlabel("width after resizing (grey: objects; dots: anchors)", fontsize="medium")
    for axes in all_axes[::_COLUMNS]:
        axes.set(ylabel="height")
    _level_legend(figure, _LEVELS)
    return figure


def _levels(results: Sequence[SetResult]) -> Figure:
    """How each set's anchors, and its positives, are shared among the levels."""
    figure, (left, right) = panels(2, 2, (5, 1.2 + 0.32 * len(results)))
    for row, result in enumerate(results):
        _level_bar(left, row, result, result.coverage.anchors_by_level)
        _level_bar(right, row, result, result.coverage.positives_by_level)
    rows = range(len(results))
    left.set_yticks(rows, [shortened(result.name) for result in results])
    right.set_yticks(rows, ["" for _ in rows])
    for axes, counted in ((left, "anchors"), (right, "positives")):
        axes.set(
            xlabel=f"% of {counted}, and their number per image",
            xlim=(0, 100),
            ylim=(len(results) - 0.5, -0.5),
        )
    _level_legend(figure, _LEVELS)
    return figure


def _level_bar(axes: Axes, row: int, result: SetResult, counts: Array) -> None:
    shares = 100 * counts / max(1, counts.sum())
    colours = [_colour(level) for level in result.recipe.rpn.levels]
    axes.barh([row] * len(counts), shares, left=shares.cumsum() - shares, color=colours)
    axes.text(102, row, f"{counts.sum() / len(result.split):,.0f}", va="center")


def _positives(results: Sequence[SetResult]) -> Figure:
    """Each set's positive anchors on one image."""
    split = results[0].split
    image = _telling_image(results[0].placed)
    pixels = None
    with suppress(OSError, InputError):  # annotations alone will do
        pixels = read_image(split.files[image], split.size_of(image))
    height, width = split.size_of(image)
    panel_size = (3 * np.clip(width / height, 0.8, 1.15), 2.8)
    figure, all_axes = panels(len(results), _COLUMNS, panel_size)
    for result, axes in zip(results, all_axes, strict=True):
        _draw_positives(axes, result, image, pixels)
    figure.supxlabel(
        "One image's objects (black) and their positive anchors, counted in each title",
        fontsize="medium",
    )
    _level_legend(figure, _LEVELS)
    return figure


def _draw_positives(axes: Axes, result: SetResult, image: int, pixels: Array | None) -> None:
    height, width = result.placed.sizes[image].tolist()
    objects = result.placed.boxes[result.placed.images == image]
    grid = grid_for((height, width), result.recipe)
    places = grid.places(match_anchors(grid, objects, result.recipe.rpn).positives)
    anchors = grid.boxes(places)

    if pixels is not None:
        axes.imshow(pixels, extent=(0, width, height, 0), alpha=0.6)
    for position, level in enumerate(grid.levels):
        _draw(axes, anchors[places.level == position][:_MOST_DRAWN], _colour(level), linewidth=0.5)
    _draw(axes, objects, "black")
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal", xticks=[], yticks=[])
    axes.set_title(f"{shortened(result.name)}: {len(anchors)}")


def _telling_image(placed: Placed) -> int:
    """An image with about six objects, of very different sizes."""
    log_areas = np.log(_sides(placed.boxes).prod(axis=1).clip(min=400))
    counts = np.bincount(placed.images)
    mean = np.bincount(placed.images, log_areas) / counts.clip(min=1)
    mean_square = np.bincount(placed.images, log_areas**2) / counts.clip(min=1)
    variance = mean_square - mean**2
    merit = variance.clip(max=4) - abs(counts - 6)
    return int(np.where(counts > 0, merit, -np.inf).argmax())


def _sides(boxes: Array) -> Array:
    """[S, 2] Widths and heights."""
    return boxes[:, 2:] - boxes[:, :2]


def _colour(level: int) -> str:
    return COLOURS[level - _LEVELS[0]]


def _draw(axes: Axes, boxes: Array, colour: str, linewidth: float = 1.3) -> None:
    outlines = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    axes.add_collection(
        PolyCollection(list(outlines), facecolors="none", edgecolors=colour, linewidths=linewidth)
    )


def _level_legend(figure: Figure, levels: Sequence[int]) -> None:
    handles = [
        Line2D([], [], color=_colour(level), linewidth=4, label=f"level {level}")
        for level in levels
    ]
    figure.legend(handles=handles, loc="outside right center")
