"""Anchors, as a few shapes repeated over regular grids.

They are numbered by level, row, column and shape. A is the number of shapes in a cell.
"""

from typing import NamedTuple

import numpy as np

from repro.data.geometry import Size
from repro.data.split import Array
from repro.settings.recipe import Recipe


class Places(NamedTuple):
    """Where S anchors are, each field [S]."""

    level: Array  # position in `AnchorGrid.levels`
    row: Array
    column: Array
    shape: Array  # which of the cell's anchors


def cell_anchors(recipe: Recipe, level: int) -> Array:
    """[A, 4] The anchors of a level's first cell, ratio by ratio."""
    settings = recipe.anchors
    stride = 2**level
    sizes = np.array(recipe.anchor_sizes(level), dtype=np.float32)
    ratios = np.array(settings.ratios, dtype=np.float32)

    # The sides of an anchor of size 1, for each ratio.
    widths = 1 / np.sqrt(ratios)
    heights = np.sqrt(ratios)
    if settings.convention == "caffe":  # whole pixels at the size of one cell, the width first
        widths = np.round(stride * widths).clip(min=1) / stride
        heights = np.round(stride * widths * ratios).clip(min=1) / stride

    sides = np.stack([np.outer(widths, sizes), np.outer(heights, sizes)], axis=-1)
    half_sides = sides.reshape(-1, 2) / 2
    if settings.convention == "torchvision":
        half_sides = np.round(half_sides).clip(min=1)
    centre = np.float32(settings.offset * stride)
    return np.hstack([centre - half_sides, centre + half_sides])


class AnchorGrid:
    """All anchors over an area of `size`, without listing them. It may lie in a larger `canvas`."""

    def __init__(self, recipe: Recipe, size: Size, canvas: Size | None = None) -> None:
        self.levels = recipe.rpn.levels
        # [levels, A, 4]
        self.first_cell = np.stack([cell_anchors(recipe, level) for level in self.levels])
        self.per_cell = self.first_cell.shape[1]

        height, width = size
        strides = 2 ** np.array(self.levels)
        self.rows = _cells_over(height, strides)
        self.columns = _cells_over(width, strides)
        # [levels + 1] The number of each level's first anchor, then the count of all.
        self.starts = np.concatenate([[0], np.cumsum(self.rows * self.columns * self.per_cell)])

        # [levels, 2] From one cell to the next, as (x, y).
        self.steps = np.stack([strides, strides], axis=1)
        if recipe.anchors.convention == "torchvision":  # it divides the canvas by the map's size
            canvas_sides = np.array(canvas or size)[::-1]
            self.steps = canvas_sides // _cells_over(canvas_sides, self.steps)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def places(self, index: Array) -> Places:
        """Where the anchors with the numbers `index` [S] are."""
        level = np.searchsorted(self.starts, index, side="right") - 1
        cell, shape = np.divmod(index - self.starts[level], self.per_cell)
        row, column = np.divmod(cell, self.columns[level])
        return Places(level, row, column, shape)

    def index(self, places: Places) -> Array:
        """[S] The anchors' numbers."""
        level, row, column, shape = places
        return self.starts[level] + (row * self.columns[level] + column) * self.per_cell + shape

    def boxes(self, places: Places) -> Array:
        """[S, 4] float32 corners."""
        level, row, column, shape = places
        x = column * self.steps[:, 0][level]
        y = row * self.steps[:, 1][level]
        corners = self.first_cell.reshape(-1, 4).take(level * self.per_cell + shape, axis=0)
        return corners + np.stack([x, y, x, y], axis=1, dtype=np.float32)

    def all_boxes(self) -> Array:
        return self.boxes(self.places(np.arange(len(self))))


def _cells_over(pixels: int | Array, strides: Array) -> Array:
    """The quotient, rounded up."""
    return (pixels + strides - 1) // strides
