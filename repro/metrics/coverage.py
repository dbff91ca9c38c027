"""How well anchors cover a split's objects, by the resize, grid and matcher that training uses."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from repro.data.geometry import Size, canvas, place_boxes, resized, round_up
from repro.data.split import Array, Split
from repro.model.anchors import AnchorGrid
from repro.model.matching import Nearest, match_anchors
from repro.settings.recipe import Input, Recipe

_IMAGES_AT_ONCE = 128  # keeps the work in the cache


class Placed(NamedTuple):
    """The G objects that a split trains on, as the network sees them."""

    objects: Array  # [G] their positions in the split
    images: Array  # [G]
    boxes: Array  # [G, 4] resized
    sizes: Array  # [I, 2] of every image, resized


class Coverage(NamedTuple):
    best_iou: Array  # [G] of each object with any anchor
    best_level: Array  # [G] the position of that anchor's level
    positives: Array  # [G] anchors that are trained to predict it
    anchors_by_level: Array  # [levels] summed over images, as are the next two
    crossing_by_level: Array  # those that reach over the image's border
    positives_by_level: Array


def place_objects(split: Split, settings: Input) -> Placed:
    objects = np.flatnonzero(split.trainable)
    images = split.images[objects]
    boxes = split.corners(objects)
    # Images of one size are resized together.
    originals, group_of_image = np.unique(split.sizes, axis=0, return_inverse=True)
    groups = _members(group_of_image[images], len(originals))
    sizes = []
    for original, members in zip(originals.tolist(), groups, strict=True):
        size = resized(original, settings)
        boxes[members] = place_boxes(boxes[members], original, size, flip=False)
        sizes.append(size)
    return Placed(objects, images, boxes, np.array(sizes)[group_of_image])


def cover(placed: Placed, recipe: Recipe) -> Coverage:
    object_count = len(placed.boxes)
    level_count = len(recipe.rpn.levels)
    coverage = Coverage(
        best_iou=np.zeros(object_count, np.float32),
        best_level=np.zeros(object_count, np.int64),
        positives=np.zeros(object_count, np.int64),
        anchors_by_level=np.zeros(level_count, np.int64),
        crossing_by_level=np.zeros(level_count, np.int64),
        positives_by_level=np.zeros(level_count, np.int64),
    )
    for grid, image_sizes, objects in _by_grid(placed, recipe):
        anchor_counts = np.diff(grid.starts) * len(image_sizes)
        coverage.anchors_by_level[:] += anchor_counts
        coverage.crossing_by_level[:] += anchor_counts - _count_inside(grid, image_sizes)

        image_starts = np.flatnonzero(np.diff(placed.images[objects], prepend=-1))
        for batch in np.split(objects, image_starts[_IMAGES_AT_ONCE::_IMAGES_AT_ONCE]):
            boxes = placed.boxes[batch]
            matches = match_anchors(grid, boxes, recipe.rpn, placed.images[batch])
            coverage.best_iou[batch] = matches.best_iou
            coverage.best_level[batch] = Nearest(grid, boxes).iou().max(axis=2).argmax(axis=1)
            coverage.positives[batch] = np.bincount(matches.objects, minlength=len(batch))
            levels = grid.places(matches.positives % len(grid)).level
            coverage.positives_by_level[:] += np.bincount(levels, minlength=level_count)
    return coverage


def grid_for(size: Size, recipe: Recipe) -> AnchorGrid:
    """The anchors of one resized image."""
    height, width = size
    return AnchorGrid(recipe, (round_up(height), round_up(width)), canvas([size], recipe.input))


def _by_grid(placed: Placed, recipe: Recipe) -> Iterator[tuple[AnchorGrid, Array, Array]]:
    """Each grid, with the sizes of the images that have it and with their objects."""
    images_by_size = defaultdict(list)
    for image, (height, width) in enumerate(placed.sizes.tolist()):
        images_by_size[round_up(height), round_up(width)].append(image)
    group_of_image = np.zeros(len(placed.sizes), dtype=np.int64)
    for group, images in enumerate(images_by_size.values()):
        group_of_image[images] = group

    groups = _members(group_of_image[placed.images], len(images_by_size))
    for (size, images), objects in zip(images_by_size.items(), groups, strict=True):
        yield grid_for(size, recipe), placed.sizes[images], objects


def _members(groups: Array, group_count: int) -> list[Array]:
    """For each group, the rising positions at which `groups` names it."""
    ends = np.bincount(groups, minlength=group_count).cumsum()
    return np.split(np.argsort(groups, kind="stable"), ends[:-1])


def _count_inside(grid: AnchorGrid, sizes: Array) -> Array:
    """[levels] The anchors that lie wholly inside images of `sizes` [I, 2].

    Along each axis, those of one shape form one run of cells.
    """
    anchors = grid.first_cell.astype(np.float64)  # [levels, A, 4]
    step = grid.steps[:, None]
    last_cell = np.stack([grid.columns, grid.rows], axis=1)[:, None] - 1
    image_sides = sizes[:, None, None, ::-1]
    first = np.ceil(-anchors[..., :2] / step).clip(min=0)
    last = np.minimum(np.floor((image_sides - anchors[..., 2:]) / step), last_cell)
    run_lengths = (last - first + 1).clip(min=0)  # [I, levels, A, 2]
    return run_lengths.prod(axis=-1).sum(axis=(0, 2)).astype(np.int64)
