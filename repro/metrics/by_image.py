"""Scores as functions of how often each image counts, which is what a bootstrap needs.

B is the number of resamples, I of images, K of classes, G of objects and D of detections.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from repro.data.split import Array, Detections, Split
from repro.metrics.matches import DetectionMatches, Matches, ProposalMatches, match_boxes
from repro.metrics.recall import SIZE_BUCKETS, BestPairRecall, scored_objects

type Weighted = Callable[[Array], Array]  # from whole counts [B, I] to scores [B]
_RECALL_STEPS = np.linspace(0, 1, 101)
_VALUES_AT_ONCE = 500_000  # in one array, which bounds memory however large a class is
_PAST_EVERY_AREA = 1e11  # COCO's evaluator ignores an object of over 1e10


class WeightedScores(NamedTuple):
    """In points; NaN where a resample has no such object."""

    overall: Array  # [B]
    by_class: Array  # [B, K]


class _Ranking(NamedTuple):
    """One class's detections, best first. Only N of them are ever anything but a false positive."""

    images: Array  # [N] of those N
    hits: list[Array]  # for each IoU threshold, those of the N that find an object
    ignored: list[Array]  # and those that do not count
    arrivals: csr_array  # [N, I] each image's detections since the one before, this one included


def weighted_recall(truth: Split, proposals: Detections, size: str | None = None) -> Weighted:
    """AR at the cap of proposals, of one size bucket or of all."""
    recalled, _ = BestPairRecall(truth, proposals).by_object(size)
    return _weighted(truth, ProposalMatches(recalled), size)


def weighted_precision(truth: Split, detections: Detections, size: str | None = None) -> Weighted:
    """AP, of one size bucket or of all."""
    if size:
        return _weighted(truth, _matches_of_size(truth, detections, size), size)
    return _weighted(truth, _detection_matches(truth, detections))


def weighted_precision_at_50(truth: Split, detections: Detections) -> Weighted:
    """AP50."""
    matches = _detection_matches(truth, detections)
    at_50 = replace(matches, hits=matches.hits[:, :1], ignored=matches.ignored[:, :1])
    return _weighted(truth, at_50)


def _weighted(truth: Split, matches: Matches, size: str | None = None) -> Weighted:
    # Objects of other sizes are left out of the totals, as crowds are.
    counted = replace(truth, crowd=~scored_objects(truth, size))
    return lambda counts: np.nan_to_num(weighted_scores(counted, matches, counts).overall)


def _detection_matches(truth: Split, detections: Detections) -> DetectionMatches:
    matches = match_boxes(truth, detections, proposals=False)
    assert isinstance(matches, DetectionMatches)
    return matches


def _matches_of_size(truth: Split, detections: Detections, size: str) -> DetectionMatches:
    """COCO forgives a detection on an object of another size, and a stray one of another size."""
    areas = np.where(scored_objects(truth, size), truth.areas, _PAST_EVERY_AREA)
    matches = _detection_matches(replace(truth, areas=areas), detections)
    low, high = SIZE_BUCKETS[size]
    box_areas = matches.detections.xywh[:, 2:].prod(axis=1)
    of_other_size = (box_areas < low) | (box_areas > high)
    return replace(matches, ignored=matches.ignored | (of_other_size[:, None] & ~matches.hits))


def resampled_counts(images: int, resamples: int) -> Array:
    """[B, I] How often each image is drawn. The same sizes always give the same draws."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(images, size=images) for _ in range(resamples))
    return np.array([np.bincount(drawn, minlength=images) for drawn in draws], dtype=np.int32)


def weighted_scores(truth: Split, matches: Matches, counts: Array) -> WeightedScores:
    """AP of detections or AR of proposals, as if each image came `counts` [B, I] times."""
    objects = _class_totals(truth, ~truth.crowd, counts)
    with np.errstate(invalid="ignore"):  # 0 / 0 where there is no object
        if isinstance(matches, ProposalMatches):
            recalled = 100 * _class_totals(truth, matches.recalled, counts)
            return WeightedScores(recalled.sum(axis=1) / objects.sum(axis=1), recalled / objects)
        by_class = _class_precisions(matches, counts, objects.astype(np.int64))
        overall = np.nansum(by_class, axis=1) / (objects > 0).sum(axis=1)
        return WeightedScores(overall, by_class)


def _class_totals(truth: Split, values: Array, counts: Array) -> Array:
    """[B, K] The sums of the objects' `values` [G]."""
    places = truth.labels, truth.images
    per_image = csr_array((values.astype(float), places), (len(truth.classes), len(truth)))
    return (per_image @ counts.T).T


def _class_precisions(matches: DetectionMatches, counts: Array, objects: Array) -> Array:
    """[B, K] AP, given the number of `objects` [B, K]."""
    weights = np.ascontiguousarray(counts.T, dtype=np.int32)
    precisions = np.full(objects.shape, np.nan)
    for label in np.flatnonzero(objects.any(axis=0)).tolist():
        ranking = _ranking(matches, label, image_count=len(weights))
        at_once = 1 + _VALUES_AT_ONCE // max(len(ranking.images), objects[:, label].max())
        for start in range(0, len(counts), at_once):
            batch = slice(start, start + at_once)
            precisions[batch, label] = _precision(ranking, weights[:, batch], objects[batch, label])
    return np.where(objects > 0, precisions, np.nan)


def _ranking(matches: DetectionMatches, label: int, image_count: int) -> _Ranking:
    ranked = np.flatnonzero(matches.detections.labels == label)
    ranked = ranked[~matches.ignored[ranked].all(axis=1)]
    ranked = ranked[np.argsort(-matches.detections.scores[ranked], kind="stable")]
    images = matches.detections.images[ranked]
    hits, ignored = matches.hits[ranked], matches.ignored[ranked]
    special = np.flatnonzero((hits | ignored).any(axis=1))
    bounds = np.append(0, special + 1)
    entries = np.ones(bounds[-1], dtype=np.int32), images[: bounds[-1]], bounds
    return _Ranking(
        images[special],
        [np.flatnonzero(column) for column in hits[special].T],
        [np.flatnonzero(column) for column in ignored[special].T],
        csr_array(entries, (len(special), image_count)),
    )


def _precision(ranking: _Ranking, weights: Array, objects: Array) -> Array:
    """[B] One class's AP, from the images' `weights` [I, B] and its number of `objects` [B].

    Precision only rises at a hit, so the hits alone give the envelope of the curve.
    """
    seen = _running_sum(ranking.arrivals @ weights)[1:]
    # [most objects + 1, B] How many of COCO's steps of recall so many found objects reach.
    recalls = np.arange(objects.max() + 1) / np.maximum(objects, 1)[:, None]
    steps_reached = np.searchsorted(_RECALL_STEPS, recalls, side="right")
    row_starts = np.arange(len(objects)) * recalls.shape[1]

    total = np.zeros(len(objects))
    for hits, ignored in zip(ranking.hits, ranking.ignored, strict=True):
        found = _running_sum(weights[ranking.images[hits]])[1:]
        skipped = _running_sum(weights[ranking.images[ignored]])[np.searchsorted(ignored, hits)]
        precision = found / np.maximum(seen[hits] - skipped, 1)
        envelope = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
        new_steps = np.diff(steps_reached.take(row_starts + found), axis=0, prepend=0)
        total += (envelope * new_steps).sum(axis=0)
    return 100 * total / (len(ranking.hits) * len(_RECALL_STEPS))


def _running_sum(values: Array) -> Array:
    """[N + 1, B] from [N, B], starting at zero."""
    return np.cumulative_sum(values, axis=0, dtype=np.int32, include_initial=True)
