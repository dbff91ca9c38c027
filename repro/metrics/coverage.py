"""How well a set of anchors covers a split's objects, by the resize, grid and matcher that training uses."""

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
    images, boxes = split.images[objects], split.corners(objects)
    originals, kind = np.unique(split.sizes, axis=0, return_inverse=True)
    sizes = [resized(original, settings) for original in originals.tolist()]
    for own, original, size in zip(
        _grouped(kind[images], len(sizes)), originals.tolist(), sizes, strict=True
    ):
        boxes[own] = place_boxes(boxes[own], original, size, flip=False)
    return Placed(objects, images, boxes, np.array(sizes)[kind])


def cover(placed: Placed, recipe: Recipe) -> Coverage:
    count, levels = len(placed.boxes), len(recipe.rpn.levels)
    per_object = np.zeros(count, np.float32), np.zeros(count, np.int64), np.zeros(count, np.int64)
    result = Coverage(*per_object, *np.zeros((3, levels), dtype=np.int64))
    for grid, sizes, objects in _by_grid(placed, recipe):
        result.anchors_by_level[:] += np.diff(grid.starts) * len(sizes)
        result.crossing_by_level[:] += np.diff(grid.starts) * len(sizes) - _inside(grid, sizes)
        firsts = np.flatnonzero(np.diff(placed.images[objects], prepend=-1))
        for some in np.split(objects, firsts[_IMAGES_AT_ONCE::_IMAGES_AT_ONCE]):
            matches = match_anchors(grid, placed.boxes[some], recipe.rpn, placed.images[some])
            result.best_iou[some] = matches.best_iou
            result.best_level[some] = (
                Nearest(grid, placed.boxes[some]).iou().max(axis=2).argmax(axis=1)
            )
            result.positives[some] = np.bincount(matches.objects, minlength=len(some))
            result.positives_by_level[:] += np.bincount(
                grid.places(matches.positives % len(grid)).level, None, levels
            )
    return result


def grid_for(size: Size, recipe: Recipe) -> AnchorGrid:
    return AnchorGrid(recipe, (round_up(size[0]), round_up(size[1])), canvas([size], recipe.input))


def _by_grid(placed: Placed, recipe: Recipe) -> Iterator[tuple[AnchorGrid, Array, Array]]:
    """Each grid, with the sizes of the images that have it and with their objects."""
    images = defaultdict(list)
    for image, (height, width) in enumerate(placed.sizes.tolist()):
        images[round_up(height), round_up(width)].append(image)
    kind = np.zeros(len(placed.sizes), dtype=np.int64)
    for number, own in enumerate(images.values()):
        kind[own] = number
    for (size, own), objects in zip(
        images.items(), _grouped(kind[placed.images], len(images)), strict=True
    ):
        yield grid_for(size, recipe), placed.sizes[own], objects


def _grouped(kinds: Array, count: int) -> list[Array]:
    """The positions that hold each of `count` kinds, rising."""
    return np.split(
        np.argsort(kinds, kind="stable"), np.bincount(kinds, minlength=count).cumsum()[:-1]
    )


def _inside(grid: AnchorGrid, sizes: Array) -> Array:
    """[levels] The anchors wholly inside images of `sizes` [I, 2]. Along each axis they form one run of cells."""
    anchors, step = grid.first_cell.astype(np.float64), grid.steps[:, None]
    last_cell = np.stack([grid.columns, grid.rows], axis=1)[:, None] - 1
    first = np.ceil(-anchors[..., :2] / step).clip(min=0)
    last = np.minimum(np.floor((sizes[:, None, None, ::-1] - anchors[..., 2:]) / step), last_cell)
    return (last - first + 1).clip(min=0).prod(axis=-1).sum(axis=(0, 2)).astype(np.int64)
