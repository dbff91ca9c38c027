"""Label anchors and sample them, with no objects-by-anchors table.

An anchor matters to an object only if their IoU reaches the negative threshold or is the object's
best. For one anchor shape those anchors fill a window of the grid. The windows are found with room
to spare. IoU is then taken inside them with the plain method's float32 operations, so that the
labels are the same, ties included.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from repro.data.split import Array
from repro.model.anchors import AnchorGrid, Places
from repro.settings.recipe import Rpn

_SLACK = 0.01  # pixels; far above the float32 rounding of an anchor's corner
_PAIRS_AT_ONCE = 1 << 16  # keeps the work in the cache, and bounds memory on crowded images


class Matches(NamedTuple):
    not_negative: Array  # [anchors] bool: positive or unused
    positives: Array  # [P] anchor numbers, rising
    objects: Array  # [P] the object that each positive is to predict
    best_iou: Array  # [G] of each object with any anchor


def match_anchors(
    grid: AnchorGrid, boxes: Array, settings: Rpn, images: Array | None = None
) -> Matches:
    """Label every anchor against the objects `boxes` [G, 4].

    With `images` [G], the objects lie in several images of one size, and only the positives are
    sought. Image i's anchors are then numbered from `i * len(grid)`.
    """
    not_negative = np.zeros(len(grid), dtype=bool)
    best_iou = np.zeros(len(boxes), dtype=np.float32)
    if not len(boxes):
        nothing = np.zeros(0, dtype=np.int64)
        return Matches(not_negative, nothing, nothing, best_iou)

    least_iou = settings.negative_iou if images is None else settings.positive_iou
    first_cells, extents = _windows(grid, boxes, least_iou)
    candidates = []
    for start, end in _batches_of_objects(extents):
        objects, places = _cells_in(first_cells[start:end], extents[start:end])
        objects += start
        anchors = grid.index(places)
        iou = _paired_iou(boxes.take(objects, axis=0), grid.boxes(places))

        # An object claims its best anchors, even below the positive threshold.
        np.maximum.at(best_iou, objects, iou)
        claimed = (iou == best_iou[objects]) & (iou >= settings.best_anchor_floor) & (iou > 0)
        if images is None:
            not_negative[anchors[claimed | (iou >= settings.negative_iou)]] = True
        else:
            anchors += images[objects] * len(grid)

        # A claim beats any overlap, and of several claims the last object's stands.
        positive = np.flatnonzero(claimed | (iou >= settings.positive_iou))
        priority = np.where(claimed[positive], 2.0 + objects[positive], iou[positive])
        candidates.append((anchors[positive], objects[positive], priority))

    anchors, objects, priority = map(np.concatenate, zip(*candidates, strict=True))
    by_priority = np.argsort(-priority, kind="stable")
    positives, winners = np.unique(anchors[by_priority], return_index=True)
    return Matches(not_negative, positives, objects[by_priority[winners]], best_iou)


def sample_anchors(
    matches: Matches, settings: Rpn, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw positives up to their share, and fill up with negatives.

    Returns anchor numbers [S] and the object of each [S], -1 for a negative.
    """
    positive_quota = int(settings.samples * settings.positive_fraction)
    chosen = rng.permutation(len(matches.positives))[:positive_quota]

    # This many distinct anchors must include enough negatives, which saves listing them all.
    negative_quota = settings.samples - len(chosen)
    enough = negative_quota + int(np.count_nonzero(matches.not_negative))
    anchor_count = len(matches.not_negative)
    drawn = rng.choice(anchor_count, min(anchor_count, enough), replace=False)
    negatives = drawn[~matches.not_negative[drawn]][:negative_quota]

    anchors = np.concatenate([matches.positives[chosen], negatives])
    objects = np.concatenate([matches.objects[chosen], np.full(len(negatives), -1)])
    return anchors, objects


class Nearest:
    """Each of G objects against the nearest anchor of every shape.

    Lengths are [2, G, levels, A], x before y, and areas are [G, levels, A].
    """

    def __init__(self, grid: AnchorGrid, boxes: Array) -> None:
        objects = boxes.T.astype(np.float64)[:, :, None, None]
        anchors = np.ascontiguousarray(grid.first_cell.transpose(2, 0, 1), dtype=np.float64)
        anchors = anchors[:, None]
        object_side = objects[2:] - objects[:2]
        anchor_side = anchors[2:] - anchors[:2]
        self.summed_areas = object_side[0] * object_side[1] + anchor_side[0] * anchor_side[1]

        self.step = grid.steps.T[:, None, :, None]
        self.last_cell = np.stack([grid.columns, grid.rows])[:, None, :, None] - 1
        # The object's centre, counted in cells from the first cell's anchor.
        self.centre = (objects[:2] + objects[2:] - anchors[:2] - anchors[2:]) / (2 * self.step)
        nearest_cell = np.clip(np.round(self.centre), 0, self.last_cell)
        distance = np.abs(self.centre - nearest_cell) * self.step

        # Along each axis the overlap falls with the distance, and ends where the boxes just touch.
        self.touching = (object_side + anchor_side) / 2
        shorter_side = np.minimum(object_side, anchor_side)
        self.overlap = np.minimum(shorter_side, self.touching - distance).clip(min=0)

    def iou(self, slack: float = 0) -> Array:
        """[G, levels, A] With every overlap taken to be `slack` pixels narrower."""
        width, height = (self.overlap - slack).clip(min=0)
        intersection = width * height
        return intersection / (self.summed_areas - intersection)

    def best_iou(self, slack: float = 0) -> Array:
        """[G]"""
        return self.iou(slack).max(axis=(1, 2))


def _windows(grid: AnchorGrid, boxes: Array, threshold: float) -> tuple[Array, Array]:
    """The cells whose anchors may reach the IoU `threshold` or be an object's best.

    Returns each window's first cell and its extent in cells, both [G, levels, A, 2] as (x, y).
    """
    nearest = Nearest(grid, boxes)
    least_iou = 0.999 * np.minimum(threshold, nearest.best_iou(_SLACK))[:, None, None]
    least_intersection = nearest.summed_areas * least_iou / (1 + least_iou)
    # What one axis must give, if the other gives all that it can.
    most_overlap = nearest.overlap + _SLACK
    least_overlap = least_intersection / most_overlap[::-1]

    reach = (nearest.touching - least_overlap + _SLACK) / nearest.step
    reach = np.where(least_overlap <= most_overlap, reach, -1)  # -1 leaves the window empty
    first = np.maximum(np.ceil(nearest.centre - reach), 0).astype(np.int64)
    last = np.minimum(np.floor(nearest.centre + reach), nearest.last_cell).astype(np.int64)
    extents = np.maximum(last - first + 1, 0)
    return np.moveaxis(first, 0, -1), np.moveaxis(extents, 0, -1)


def _batches_of_objects(extents: Array) -> list[tuple[int, int]]:
    """(start, end) of runs of objects whose windows hold about `_PAIRS_AT_ONCE` cells."""
    cells_per_object = extents.prod(axis=-1).sum(axis=(1, 2))
    batch_of_object = np.cumsum(cells_per_object) // _PAIRS_AT_ONCE
    starts = np.flatnonzero(np.diff(batch_of_object)) + 1
    return list(pairwise([0, *starts, len(extents)]))


def _cells_in(first_cells: Array, extents: Array) -> tuple[Array, Places]:
    """One entry for every cell of every window: its object and its anchor."""
    counts = extents.prod(axis=-1)
    windows = np.nonzero(counts)  # their objects, levels and shapes
    counts = counts[windows]
    first_entries = np.cumsum(counts) - counts
    # One table, because repeating it once is quicker than repeating each row.
    table = np.stack([*windows, *first_cells[windows].T, extents[windows][:, 0], first_entries])
    objects, level, shape, left, top, width, first_entry = np.repeat(table, counts, axis=1)
    down, across = np.divmod(np.arange(len(objects)) - first_entry, width)
    return objects, Places(level, top + down, left + across, shape)


def _paired_iou(a: Array, b: Array) -> Array:
    """[S] IoU of the boxes a[i] and b[i]."""
    left, right = np.maximum(a[:, 0], b[:, 0]), np.minimum(a[:, 2], b[:, 2])
    top, bottom = np.maximum(a[:, 1], b[:, 1]), np.minimum(a[:, 3], b[:, 3])
    width, height = np.maximum(right - left, 0), np.maximum(bottom - top, 0)
    intersection = width * height
    return intersection / (_area(a) + _area(b) - intersection)


def _area(boxes: Array) -> Array:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
