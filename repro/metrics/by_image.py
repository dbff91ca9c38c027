"""Scores as functions of how often each image counts, for the bootstrap; and how well each image went."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from repro.data.split import Array, Detections, Split
from repro.metrics.coco import DETECTIONS_CAP, evaluated
from repro.metrics.recall import IOU_THRESHOLDS, BestPairRecall

Weighted = Callable[[Array], float]  # of [I] counts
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
    hits = np.bincount(truth.images[objects], (iou[:, None] >= IOU_THRESHOLDS).mean(axis=1), len(truth))
    counts = np.bincount(truth.images[~truth.crowd], minlength=len(truth))
    return lambda weights: 100 * float(weights @ hits) / max(1, int(weights @ counts))


def weighted_precision(truth: Split, detections: Detections) -> Weighted:
    """AP. Matching stays within an image, so it is done once."""
    rankings = list(_rankings(truth, detections))

    def average_precision(weights: Array) -> float:
        means = []
        for ranking in rankings:
            if objects := weights[ranking.objects].sum():
                own = weights[ranking.images]
                seen = own.cumsum()
                means += [_area(own, seen, *one, objects) for one in zip(ranking.hits, ranking.ignored, strict=True)]
        return 100 * float(np.mean(means)) if means else 0.0

    return average_precision


def image_quality(truth: Split, found: Detections, *, proposals: bool) -> Array:
    """[I] The mean over an image's objects of their best box's IoU, times its score if it is a detection."""
    starts, quality = np.searchsorted(found.images, np.arange(len(truth) + 1)), np.zeros(len(truth))
    for image in np.intersect1d(truth.images, found.images):
        boxes, objects = slice(*starts[image : image + 2]), slice(*truth.starts[image : image + 2])
        iou = coco_mask.iou(found.xywh[boxes], truth.xywh[objects], [0] * len(truth.xywh[objects]))
        if not proposals:
            iou = iou * found.scores[boxes, None] * (found.labels[boxes, None] == truth.labels[objects])
        quality[image] = 100 * iou.max(axis=0).mean()
    return quality


def _area(weights: Array, seen: Array, hits: Array, ignored: Array, objects: int) -> float:
    """Precision only rises at a hit, so the hits alone give the curve's envelope."""
    found = weights[hits].cumsum()
    counted = seen[hits] - np.append(0, weights[ignored].cumsum())[np.searchsorted(ignored, hits)]
    envelope = np.maximum.accumulate(np.append(found / np.maximum(counted, 1), 0)[::-1])[::-1]
    return float(envelope[np.searchsorted(found / objects, _RECALL_STEPS)].mean())


def _rankings(truth: Split, detections: Detections) -> Iterator[_Ranking]:
    evaluation = evaluated(truth, detections, [DETECTIONS_CAP], "hotcoco", by_class=True, by_size=False)
    by_class: dict[int, list[tuple[Array, ...]]] = {label: [] for label in np.unique(truth.labels[~truth.crowd])}
    for one in evaluation.evalImgs:
        if one and one["dtScores"]:
            scores, matched, ignored = (np.array(one[key]) for key in ("dtScores", "dtMatches", "dtIgnore"))
            columns = scores, np.full(len(scores), one["image_id"] - 1), matched > 0, ignored.astype(bool)
            with suppress(KeyError):  # a class with no object has no AP
                by_class[one["category_id"] - 1].append(columns)
    for label, parts in by_class.items():
        nothing = np.zeros(0), np.zeros(0, dtype=np.int64), *np.zeros((2, len(IOU_THRESHOLDS), 0), dtype=bool)
        scores, images, matched, ignored = (np.concatenate(one, axis=-1) for one in zip(nothing, *parts, strict=True))
        order, objects = np.lexsort((images, -scores)), truth.images[(truth.labels == label) & ~truth.crowd]
        hits, skipped = ([np.flatnonzero(row[order]) for row in one] for one in (matched & ~ignored, ignored))
        yield _Ranking(images[order], hits, skipped, objects)
