"""Anchors, as a few shapes repeated over regular grids. They are numbered by level, row, column and shape."""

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
    settings, stride = recipe.anchors, 2**level
    sizes, ratios = (
        np.array(values, dtype=np.float32)
        for values in (recipe.anchor_sizes(level), settings.ratios)
    )
    widths, heights = 1 / np.sqrt(ratios), np.sqrt(ratios)
    if settings.convention == "caffe":  # whole pixels at the size of one cell, the width first
        widths = np.round(stride * widths).clip(min=1) / stride
        heights = np.round(stride * widths * ratios).clip(min=1) / stride
    half = np.stack([np.outer(widths, sizes), np.outer(heights, sizes)], axis=-1).reshape(-1, 2) / 2
    if settings.convention == "torchvision":
        half = np.round(half).clip(min=1)
    centre = np.float32(settings.offset * stride)
    return np.hstack([centre - half, centre + half])


class AnchorGrid:
    """All anchors over an area of a given size, without listing them. The area may be part of a larger canvas."""

    def __init__(self, recipe: Recipe, size: Size, canvas: Size | None = None) -> None:
        self.levels = recipe.rpn.levels
        self.first_cell = np.stack(
            [cell_anchors(recipe, level) for level in self.levels]
        )  # [levels, A, 4]
        self.per_cell = self.first_cell.shape[1]
        strides = 2 ** np.array(self.levels)
        self.rows, self.columns = (-(-side // strides) for side in size)
        self.starts = np.concatenate([[0], np.cumsum(self.rows * self.columns * self.per_cell)])
        self.steps = np.stack(
            [strides, strides], axis=1
        )  # [levels, 2] from one cell to the next, as (x, y)
        if (
            recipe.anchors.convention == "torchvision"
        ):  # it divides the canvas by the size of the map
            padded = np.array(canvas or size)[::-1]
            self.steps = padded // -(-padded // self.steps)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def places(self, index: Array) -> Places:
        level = np.searchsorted(self.starts, index, side="right") - 1
        cell, shape = np.divmod(index - self.starts[level], self.per_cell)
        row, column = np.divmod(cell, self.columns[level])
        return Places(level, row, column, shape)

    def index(self, places: Places) -> Array:
        level, row, column, shape = places
        return self.starts[level] + (row * self.columns[level] + column) * self.per_cell + shape

    def boxes(self, places: Places) -> Array:
        """[S, 4] float32 corners."""
        level, row, column, shape = places
        x, y = column * self.steps[:, 0][level], row * self.steps[:, 1][level]
        corners = self.first_cell.reshape(-1, 4).take(level * self.per_cell + shape, axis=0)
        return corners + np.stack([x, y, x, y], axis=1, dtype=np.float32)

    def all_boxes(self) -> Array:
        return self.boxes(self.places(np.arange(len(self))))
