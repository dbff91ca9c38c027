"""Label anchors and sample them, with no objects-by-anchors table.

An anchor matters to an object only if their IoU reaches the negative threshold or is the object's best. For one
anchor shape those anchors fill a window of the grid. The windows are found with room to spare, then IoU is taken
inside them with the plain method's float32 operations, so that labels are the same, ties included.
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

    With `images` [G], the objects lie in several images of one size, and only the positives are sought. Image i's
    anchors are then numbered from `i * len(grid)`.
    """
    not_negative = np.zeros(len(grid), dtype=bool)
    best_iou = np.zeros(len(boxes), dtype=np.float32)
    if not len(boxes):
        return Matches(
            not_negative, np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64), best_iou
        )

    first, extent = _windows(
        grid, boxes, settings.negative_iou if images is None else settings.positive_iou
    )
    batch_of_object = np.cumsum(extent.prod(axis=-1).sum(axis=(1, 2))) // _PAIRS_AT_ONCE
    cuts = [0, *np.flatnonzero(np.diff(batch_of_object)) + 1, len(boxes)]
    candidates = []
    for start, end in pairwise(cuts):
        objects, places = _cells_in(first[start:end], extent[start:end])
        objects += start
        anchors, iou = (
            grid.index(places),
            _paired_iou(boxes.take(objects, axis=0), grid.boxes(places)),
        )
        np.maximum.at(best_iou, objects, iou)
        claimed = (iou == best_iou[objects]) & (iou >= settings.best_anchor_floor) & (iou > 0)
        if images is None:
            not_negative[anchors[claimed | (iou >= settings.negative_iou)]] = True
        else:
            anchors += images[objects] * len(grid)
        positive = np.flatnonzero(claimed | (iou >= settings.positive_iou))
        # A claim beats any overlap, and of several claims the last object's stands.
        priority = np.where(claimed[positive], 2.0 + objects[positive], iou[positive])
        candidates.append((anchors[positive], objects[positive], priority))

    anchors, objects, priority = (
        np.concatenate(column) for column in zip(*candidates, strict=True)
    )
    order = np.argsort(-priority, kind="stable")
    positives, winner = np.unique(anchors[order], return_index=True)
    return Matches(not_negative, positives, objects[order[winner]], best_iou)


def sample_anchors(
    matches: Matches, settings: Rpn, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw positives up to their share, and fill up with negatives.

    Returns anchor numbers [S] and the object of each [S], -1 for a negative.
    """
    chosen = rng.permutation(len(matches.positives))[
        : int(settings.samples * settings.positive_fraction)
    ]
    wanted, total = settings.samples - len(chosen), len(matches.not_negative)
    # This many distinct anchors must include enough negatives, which saves listing them all.
    drawn = rng.choice(
        total, min(total, wanted + int(np.count_nonzero(matches.not_negative))), replace=False
    )
    negatives = drawn[~matches.not_negative[drawn]][:wanted]
    anchors = np.concatenate([matches.positives[chosen], negatives])
    return anchors, np.concatenate([matches.objects[chosen], np.full(len(negatives), -1)])


class Nearest:
    """Each of G objects against the nearest anchor of every shape. Fields are [2, G, levels, A], x before y."""

    def __init__(self, grid: AnchorGrid, boxes: Array) -> None:
        corners = boxes.T.astype(np.float64)[:, :, None, None]
        anchors = np.ascontiguousarray(grid.first_cell.transpose(2, 0, 1), dtype=np.float64)[
            :, None
        ]
        object_side, anchor_side = corners[2:] - corners[:2], anchors[2:] - anchors[:2]
        self.step = grid.steps.T[:, None, :, None]
        self.last_cell = np.stack([grid.columns, grid.rows])[:, None, :, None] - 1
        self.centre = (corners[:2] + corners[2:] - anchors[:2] - anchors[2:]) / (
            2 * self.step
        )  # in cells
        # Along each axis the overlap falls with the distance between centres, and ends at `touching`.
        self.touching = (object_side + anchor_side) / 2
        distance = (
            np.abs(self.centre - np.clip(np.round(self.centre), 0, self.last_cell)) * self.step
        )
        self.overlap = np.minimum(
            np.minimum(object_side, anchor_side), self.touching - distance
        ).clip(min=0)
        self.areas = (
            object_side[0] * object_side[1] + anchor_side[0] * anchor_side[1]
        )  # [G, levels, A]

    def iou(self, slack: float = 0) -> Array:
        """[G, levels, A] With every overlap taken to be `slack` pixels narrower."""
        shared = np.multiply(*(self.overlap - slack).clip(min=0))
        return shared / (self.areas - shared)

    def best_iou(self, slack: float = 0) -> Array:
        return self.iou(slack).max(axis=(1, 2))


def _windows(grid: AnchorGrid, boxes: Array, threshold: float) -> tuple[Array, Array]:
    """First cell and extent in cells of the windows, each [G, levels, A, 2] as (x, y)."""
    nearest = Nearest(grid, boxes)
    least_iou = 0.999 * np.minimum(threshold, nearest.best_iou(_SLACK))[:, None, None]
    at_most = nearest.overlap + _SLACK
    least_overlap = nearest.areas * least_iou / (1 + least_iou) / at_most[::-1]
    reach = np.where(
        least_overlap <= at_most, (nearest.touching - least_overlap + _SLACK) / nearest.step, -1
    )
    first = np.maximum(np.ceil(nearest.centre - reach), 0).astype(np.int64)
    last = np.minimum(np.floor(nearest.centre + reach), nearest.last_cell).astype(np.int64)
    return np.moveaxis(first, 0, -1), np.moveaxis(np.maximum(last - first + 1, 0), 0, -1)


def _cells_in(first: Array, extent: Array) -> tuple[Array, Places]:
    """One entry for every cell of every window: its object and its anchor."""
    counts = extent.prod(axis=-1)
    window = np.nonzero(counts)
    counts = counts[window]
    table = np.stack([*window, *first[window].T, extent[window][:, 0], np.cumsum(counts) - counts])
    objects, level, shape, column, row, width, start = np.repeat(table, counts, axis=1)
    down, across = np.divmod(np.arange(len(start)) - start, width)
    return objects, Places(level, row + down, column + across, shape)


def _paired_iou(a: Array, b: Array) -> Array:
    """[S] IoU of the boxes a[i] and b[i]."""
    width = np.maximum(np.minimum(a[:, 2], b[:, 2]) - np.maximum(a[:, 0], b[:, 0]), 0)
    height = np.maximum(np.minimum(a[:, 3], b[:, 3]) - np.maximum(a[:, 1], b[:, 1]), 0)
    areas = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1]) + (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    return width * height / (areas - width * height)
