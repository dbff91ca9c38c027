"""The anchors that a step's loss reads, chosen in the loader: that needs no network."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from repro.data.geometry import round_up
from repro.data.plan import View
from repro.data.split import Array
from repro.model.anchors import AnchorGrid, Places
from repro.model.matching import Matches, match_anchors, sample_anchors
from repro.model.rpn import AnchorSamples
from repro.settings.recipe import Recipe

_CELL_SLOTS = 16  # each new shape costs a kernel its compilation, so cells come in multiples


class ImageSamples(NamedTuple):
    """The S anchors that were sampled in one image."""

    grid: AnchorGrid
    matches: Matches  # of all the grid's anchors
    numbers: Array  # [S] in the grid
    places: Places
    positive: Array  # [S] bool
    objects: Array  # [S, 4] the box that a positive is to predict; zeros for a negative


def sample_image(recipe: Recipe, view: View, boxes: Array) -> ImageSamples:
    """Match the anchors to the objects `boxes` [G, 4], and draw the samples."""
    # Anchors over the padding are left out, so that the canvas does not change what is sampled.
    height, width = view.size
    grid = AnchorGrid(recipe, (round_up(height), round_up(width)), view.canvas)
    matches = match_anchors(grid, boxes, recipe.rpn)
    rng = np.random.default_rng([*view.sample_seed, 1])
    numbers, matched = sample_anchors(matches, recipe.rpn, rng)

    positive = matched >= 0
    objects = np.zeros((len(numbers), 4), boxes.dtype)
    objects[positive] = boxes[matched[positive]]
    return ImageSamples(grid, matches, numbers, grid.places(numbers), positive, objects)


def loss_weights(images: Sequence[ImageSamples], images_per_loss: int) -> Array:
    """[N] One over the number of samples in each image's group."""
    # As in MMDetection, an image counts as having at least one sample of each kind.
    counts = [max(image.positive.sum(), 1) + max((~image.positive).sum(), 1) for image in images]
    per_group = np.reshape(counts, (-1, images_per_loss)).sum(axis=1, dtype=np.float32)
    return 1 / per_group.repeat(images_per_loss)


def collate(
    recipe: Recipe, images: Sequence[ImageSamples], weights: Array, fixed_shapes: bool
) -> AnchorSamples:
    """The samples of one pass, with each cell listed once however many of its anchors are drawn."""
    slots = len(images) * recipe.rpn.samples
    level, row, column, shape = np.concatenate([image.places for image in images], axis=1)
    image_index = np.repeat(np.arange(len(images)), [len(image.numbers) for image in images])
    sample_cells = np.column_stack([image_index, row, column])  # [S, 3]

    cells: dict[int, Tensor] = {}
    cell_index = np.zeros_like(shape)  # [S] among the cells of all levels, end to end
    level_start = 0
    for position, level_number in enumerate(recipe.rpn.levels):
        on_level = level == position
        distinct, index_on_level = np.unique(sample_cells[on_level], axis=0, return_inverse=True)
        cell_slots = slots if fixed_shapes else len(distinct) + -len(distinct) % _CELL_SLOTS
        cells[level_number] = padded(distinct, cell_slots)
        cell_index[on_level] = level_start + index_on_level
        level_start += cell_slots

    anchors = np.concatenate([image.grid.boxes(image.places) for image in images])
    return AnchorSamples(
        cells=cells,
        places=padded(cell_index * recipe.anchors_per_cell + shape, slots),
        positive=padded(np.concatenate([image.positive for image in images]), slots),
        anchors=padded(anchors, slots),
        objects=padded(np.concatenate([image.objects for image in images]), slots),
        weights=padded(weights[image_index], slots),
    )


def padded(values: Array, length: int) -> Tensor:
    """[length, ...] with zeros after the values."""
    zeros = np.zeros((length - len(values), *values.shape[1:]), values.dtype)
    return torch.from_numpy(np.concatenate([values, zeros]))
