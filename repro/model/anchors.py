"""Anchors, as a few shapes repeated over regular grids. They are numbered by level, row, column and shape."""

from typing import NamedTuple

import numpy as np

from repro.data.geometry import Size
from repro.data.split import Array
from repro.recipe import Recipe


class Places(NamedTuple):
    """Where S anchors are, each field [S]."""

    level: Array  # position in `AnchorGrid.levels`
    row: Array
    column: Array
    shape: Array  # which of the cell's anchors


def cell_anchors(recipe: Recipe, level: int) -> Array:
    """[A, 4] The anchors of a level's first cell, ratio by ratio."""
    sizes = np.array(recipe.anchor_sizes(level), dtype=np.float32)
    stretch = np.sqrt(np.array(recipe.anchors.ratios, dtype=np.float32))
    half = np.stack([np.outer(1 / stretch, sizes), np.outer(stretch, sizes)], axis=-1).reshape(-1, 2) / 2
    centre = np.float32(recipe.anchors.offset * 2**level)
    return np.hstack([centre - half, centre + half])


class AnchorGrid:
    """All anchors over an area of a given size, without listing them."""

    def __init__(self, recipe: Recipe, size: Size) -> None:
        self.levels = recipe.rpn.levels
        self.first_cell = np.stack([cell_anchors(recipe, level) for level in self.levels])  # [levels, A, 4]
        self.per_cell = self.first_cell.shape[1]
        self.strides = 2 ** np.array(self.levels)
        self.rows, self.columns = (-(-side // self.strides) for side in size)
        self.starts = np.concatenate([[0], np.cumsum(self.rows * self.columns * self.per_cell)])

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
        shift = np.stack([column, row, column, row], axis=1) * self.strides[level, None]
        return self.first_cell[level, shape] + shift.astype(np.float32)

    def all_boxes(self) -> Array:
        return self.boxes(self.places(np.arange(len(self))))
