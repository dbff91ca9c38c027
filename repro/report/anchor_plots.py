"""Anchor sets and their coverage, as plots."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from repro.data.images import read_image
from repro.data.split import Array
from repro.errors import InputError
from repro.metrics.coverage import Placed, grid_for
from repro.model.anchors import AnchorGrid
from repro.model.matching import match_anchors
from repro.report.anchor_tables import SetResult
from repro.report.pictures import COLOURS
from repro.report.style import panels, plain_log_axis, shortened, styled
from repro.settings.recipe import Recipe

_LEVELS = range(2, 7)
_COLUMNS = 4


def first_cell(name: str, recipe: Recipe) -> Figure:
    with styled():
        figure, [axes] = panels(1, 1, (7, 6.5))
        for level, boxes in zip(
            recipe.rpn.levels, AnchorGrid(recipe, (1, 1)).first_cell, strict=True
        ):
            _draw(axes, boxes, _colour(level))
        axes.autoscale()
        axes.invert_yaxis()
        axes.set(
            aspect="equal", title=f"The first cell's anchors of {name}", xlabel="x", ylabel="y"
        )
        _level_legend(figure, recipe.rpn.levels)
    return figure


def coverage_plots(results: Sequence[SetResult], title: str) -> dict[str, Figure]:
    with styled():
        drawn = {
            "best-iou": _best_iou,
            "shapes": _shapes,
            "levels": _levels,
            "positives": _positives,
        }
        figures = {name: draw(results) for name, draw in drawn.items()}
        for figure in figures.values():
            figure.suptitle(title)
    return figures


def _best_iou(results: Sequence[SetResult]) -> Figure:
    figure, [axes] = panels(1, 1, (8, 4.5))
    steps = np.linspace(0, 1, 201)
    for number, one in enumerate(results):
        covered = 100 - 100 * np.searchsorted(np.sort(one.coverage.best_iou), steps) / len(
            one.coverage.best_iou
        )
        style = {"color": COLOURS[number % 7], "linestyle": ("-", "--", ":", "-.")[number % 4]}
        axes.plot(steps, covered, label=f" {shortened(one.name)}", **style)  # type: ignore[arg-type]
    axes.set(
        xlabel="IoU",
        ylabel="% of objects with an anchor at least this good",
        xlim=(0, 1),
        ylim=(0, 101),
    )
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _shapes(results: Sequence[SetResult]) -> Figure:
    figure, all_axes = panels(len(results), _COLUMNS, (3.1, 3.1))
    edges = np.geomspace(2, 2048, 51)
    for one, axes in zip(results, all_axes, strict=True):
        sides = (one.placed.boxes[:, 2:] - one.placed.boxes[:, :2]).clip(edges[0], edges[-1])
        counts = np.histogram2d(sides[:, 1], sides[:, 0], [edges, edges])[0]
        axes.pcolormesh(
            edges,
            edges,
            np.sqrt(counts),
            cmap="Greys",
            vmax=1.5 * np.sqrt(counts.max()),
            rasterized=True,
        )
        for level, boxes in zip(
            one.recipe.rpn.levels, AnchorGrid(one.recipe, (1, 1)).first_cell, strict=True
        ):
            axes.scatter(
                boxes[:, 2] - boxes[:, 0],
                boxes[:, 3] - boxes[:, 1],
                s=28,
                color=_colour(level),
                edgecolor="white",
            )
        plain_log_axis(axes, "x", base=4)
        plain_log_axis(axes, "y", base=4)
        axes.set(title=shortened(one.name), aspect="equal")
    figure.supxlabel("width after resizing (grey: objects; dots: anchors)", fontsize="medium")
    for axes in all_axes[::_COLUMNS]:
        axes.set(ylabel="height")
    _level_legend(figure, _LEVELS)
    return figure


def _levels(results: Sequence[SetResult]) -> Figure:
    figure, both = panels(2, 2, (5, 1.2 + 0.32 * len(results)))
    for axes, (title, field) in zip(
        both,
        {"anchors": "anchors_by_level", "positives": "positives_by_level"}.items(),
        strict=True,
    ):
        for row, one in enumerate(results):
            load = getattr(one.coverage, field)
            shares = 100 * load / max(1, load.sum())
            colours = [*map(_colour, one.recipe.rpn.levels)]
            axes.barh([row] * len(load), shares, left=shares.cumsum() - shares, color=colours)
            axes.text(102, row, f"{load.sum() / len(one.split):,.0f}", va="center")
        axes.set_yticks(
            range(len(results)), [shortened(one.name) * (axes is both[0]) for one in results]
        )
        axes.set(
            xlabel=f"% of {title}, and their number per image",
            xlim=(0, 100),
            ylim=(len(results) - 0.5, -0.5),
        )
    _level_legend(figure, _LEVELS)
    return figure


def _positives(results: Sequence[SetResult]) -> Figure:
    split, image, pixels = results[0].split, _telling_image(results[0].placed), None
    with suppress(OSError, InputError):  # annotations alone will do
        pixels = read_image(split.files[image], split.size_of(image))
    height, width = split.size_of(image)
    figure, all_axes = panels(len(results), _COLUMNS, (3 * np.clip(width / height, 0.8, 1.15), 2.8))
    for one, axes in zip(results, all_axes, strict=True):
        (height, width), boxes = (
            one.placed.sizes[image].tolist(),
            one.placed.boxes[one.placed.images == image],
        )
        if pixels is not None:
            axes.imshow(pixels, extent=(0, width, height, 0), alpha=0.6)
        grid = grid_for((height, width), one.recipe)
        places = grid.places(match_anchors(grid, boxes, one.recipe.rpn).positives)
        for position, level in enumerate(grid.levels):
            _draw(
                axes,
                grid.boxes(places)[places.level == position][:2000],
                _colour(level),
                linewidth=0.5,
            )
        _draw(axes, boxes, "black")
        axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal", xticks=[], yticks=[])
        axes.set_title(f"{shortened(one.name)}: {len(places.level)}")
    figure.supxlabel(
        "One image's objects (black) and their positive anchors, counted in each title",
        fontsize="medium",
    )
    _level_legend(figure, _LEVELS)
    return figure


def _telling_image(placed: Placed) -> int:
    """One with a few objects of very different sizes."""
    sizes = np.log((placed.boxes[:, 2:] - placed.boxes[:, :2]).prod(axis=1).clip(min=400))
    counts = np.bincount(placed.images)
    mean, mean_square = (
        np.bincount(placed.images, one) / counts.clip(min=1) for one in (sizes, sizes**2)
    )
    return int(
        np.where(
            counts > 0, (mean_square - mean**2).clip(max=4) - abs(counts - 6), -np.inf
        ).argmax()
    )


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
