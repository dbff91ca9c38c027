"""Scores as functions of how often each image counts, for the bootstrap; and how well each image went."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from repro.data.split import Array, Detections, Split
from repro.metrics.coco import DETECTIONS_CAP, evaluated
from repro.metrics.recall import IOU_THRESHOLDS, BestPairRecall

Weighted = Callable[[Array], Array]  # from B sets of counts [B, I] to scores [B]
_RECALL_STEPS = np.linspace(0, 1, 101)


class _Ranking(NamedTuple):
    """One class's detections, best first."""

    images: Array  # [D]
    hits: list[Array]  # for each IoU threshold, the ranks that find an object
    ignored: list[Array]  # and those that fall on a crowd
    objects: Array  # [G] the image of each object


def weighted_recall(truth: Split, proposals: Detections) -> Weighted:
    """AR1000."""
    objects, iou = BestPairRecall(truth, proposals).matched(1000, ~truth.crowd)
    hits = np.bincount(
        truth.images[objects], (iou[:, None] >= IOU_THRESHOLDS).mean(axis=1), len(truth)
    )
    counts = np.bincount(truth.images[~truth.crowd], minlength=len(truth))
    return lambda weights: 100 * (weights @ hits) / np.maximum(weights @ counts, 1)


def weighted_precision(truth: Split, detections: Detections) -> Weighted:
    """AP. Matching stays within an image, so it is done once."""
    rankings = list(_rankings(truth, detections))

    def average_precision(weights: Array) -> Array:
        total, classes = np.zeros(len(weights)), np.zeros(len(weights))
        for ranking in rankings:
            objects, own = (
                weights[:, ranking.objects].sum(axis=1),
                weights.take(ranking.images, axis=1),
            )
            seen = own.cumsum(axis=1, dtype=own.dtype)
            needed = np.stack(
                [np.searchsorted(np.arange(n + 1) / max(n, 1), _RECALL_STEPS) for n in objects]
            )
            areas = [
                _area(own, seen, *one, needed)
                for one in zip(ranking.hits, ranking.ignored, strict=True)
            ]
            total, classes = total + np.mean(areas, axis=0), classes + (objects > 0)
        return 100 * total / np.maximum(classes, 1)

    return average_precision


def image_quality(truth: Split, found: Detections, *, proposals: bool) -> Array:
    """[I] The mean over an image's objects of their best box's IoU, times its score if it is a detection."""
    quality = np.zeros(len(truth))
    for boxes, iou, same_class in _overlaps(truth, found, crowd=np.zeros_like(truth.crowd)):
        fit = iou if proposals else iou * found.scores[boxes, None] * same_class
        quality[found.images[boxes.start]] = 100 * fit.max(axis=0).mean()
    return quality


def _area(weights: Array, seen: Array, hits: Array, ignored: Array, needed: Array) -> Array:
    """[B] Precision only rises at a hit, so the hits alone give the curve's envelope.

    `weights` and their running sums `seen` are [B, D]. `needed` [B, 101] is how many objects each step of recall takes.
    """
    found, skipped = (
        np.cumulative_sum(weights.take(some, axis=1), axis=1, include_initial=True)
        for some in (hits, ignored)
    )
    counted = seen.take(hits, axis=1) - skipped.take(np.searchsorted(ignored, hits), axis=1)
    precision = np.zeros(
        (len(weights), len(hits) + 2)
    )  # with a place before the first hit and one after the last
    precision[:, 1:-1] = found[:, 1:] / np.maximum(counted, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.stack([own.searchsorted(steps) for own, steps in zip(found, needed, strict=True)])
    return np.take_along_axis(envelope, reached, axis=1).mean(axis=1)


def _rankings(truth: Split, detections: Detections) -> Iterator[_Ranking]:
    groups = detections.images * len(truth.classes) + detections.labels
    order = np.argsort(groups, kind="stable")
    counted = np.sort(
        order[
            np.arange(len(order)) - np.searchsorted(groups[order], groups[order]) < DETECTIONS_CAP
        ]
    )
    matched, ignored = _matches(truth, detections := detections.subset(counted))
    for label in np.unique(truth.labels[~truth.crowd]):  # a class with no object has no AP
        own = np.flatnonzero(detections.labels == label)
        own = own[np.argsort(-detections.scores[own], kind="stable")]
        hits, skipped = ([*map(np.flatnonzero, one[own].T)] for one in (matched, ignored))
        yield _Ranking(
            detections.images[own],
            hits,
            skipped,
            truth.images[(truth.labels == label) & ~truth.crowd],
        )


def _matches(truth: Split, detections: Detections) -> tuple[Array, Array]:
    """[D, IoU thresholds] Which detections find an object, and which fall on a crowd."""
    # The evaluator is slow to tell of each detection, and most overlap nothing enough to take part.
    near = np.zeros(len(detections.scores), dtype=bool)
    for boxes, iou, same_class in _overlaps(truth, detections, truth.crowd):
        near[boxes] = (same_class & (iou >= 0.99 * IOU_THRESHOLDS[0])).any(axis=1)
    evaluation = evaluated(
        truth, detections.subset(near), [DETECTIONS_CAP], "hotcoco", by_class=True, by_size=False
    )
    positions, (matched, ignored) = (
        np.flatnonzero(near),
        np.zeros((2, len(near), len(IOU_THRESHOLDS)), dtype=bool),
    )
    for one in evaluation.evalImgs:
        if one and one["dtIds"]:
            own = positions[np.array(one["dtIds"]) - 1]
            matched[own], ignored[own] = (
                np.transpose(one["dtMatches"]),
                np.transpose(one["dtIgnore"]),
            )
    return matched & ~ignored, ignored


def _overlaps(
    truth: Split, found: Detections, crowd: Array
) -> Iterator[tuple[slice, Array, Array]]:
    """For each image with both: its R boxes, their IoU with its objects [R, G], and whether their classes agree."""
    starts = np.searchsorted(found.images, np.arange(len(truth) + 1))
    for image in np.intersect1d(truth.images, np.flatnonzero(np.diff(starts))):
        boxes, objects = slice(*starts[image : image + 2]), slice(*truth.starts[image : image + 2])
        iou = coco_mask.iou(found.xywh[boxes], truth.xywh[objects], crowd[objects].tolist())
        yield boxes, iou, found.labels[boxes, None] == truth.labels[objects]
