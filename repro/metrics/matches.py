"""Which boxes find which objects. Matching stays within an image, so it outlasts any resampling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from hotcoco.primitives import bbox_iou

from repro.data.split import Array, Detections, Split
from repro.metrics.caps import caps_for
from repro.metrics.coco import evaluated
from repro.metrics.lvis import apply_lvis_rules
from repro.metrics.recall import IOU_THRESHOLDS, BestPairRecall

_NEAR = 0.495  # just under COCO's lowest threshold of IoU


@dataclass(frozen=True)
class DetectionMatches:
    """D detections at T IoU thresholds."""

    detections: Detections  # those within the cap
    hits: Array  # [D, T] finds an object
    ignored: Array  # [D, T] neither right nor wrong, as on a crowd


@dataclass(frozen=True)
class ProposalMatches:
    recalled: Array  # [G] the share of the IoU thresholds at which each object has a proposal


type Matches = DetectionMatches | ProposalMatches


def match_boxes(truth: Split, found: Detections, *, proposals: bool) -> Matches:
    return _match_proposals(truth, found) if proposals else _match_detections(truth, found)


def _match_proposals(truth: Split, proposals: Detections) -> ProposalMatches:
    """By best pairs."""
    recall = BestPairRecall(truth, proposals)
    objects, iou = recall.matched(recall.caps.proposals, ~truth.crowd)
    recalled = np.zeros(len(truth.labels))
    recalled[objects] = (iou[:, None] >= IOU_THRESHOLDS).mean(axis=1)
    return ProposalMatches(recalled)


def _match_detections(truth: Split, detections: Detections) -> DetectionMatches:
    """By COCO's rules, or by LVIS's for its data."""
    cap = caps_for(truth).detections
    truth, detections = apply_lvis_rules(truth, detections)
    detections = _best_of_each_class(detections, cap)
    # The evaluator is slow to tell of each detection, and most overlap no object enough to match.
    is_near = np.zeros(len(detections.scores), dtype=bool)
    for boxes, objects, iou in _overlaps(truth, detections):
        same_class = detections.labels[boxes, None] == truth.labels[objects]
        is_near[boxes] = (same_class & (iou >= _NEAR)).any(axis=1)
    near = np.flatnonzero(is_near)
    evaluation = evaluated(
        truth, detections.subset(near), [cap], "hotcoco", by_class=True, by_size=False
    )

    thresholds = len(evaluation.params.iouThrs)
    matched, ignored = np.zeros((2, len(is_near), thresholds), dtype=bool)
    if cells := [cell for cell in evaluation.evalImgs if cell and cell["dtIds"]]:
        rows = near[np.concatenate([cell["dtIds"] for cell in cells]) - 1]
        matched[rows] = np.hstack([cell["dtMatches"] for cell in cells]).T
        ignored[rows] = np.hstack([cell["dtIgnore"] for cell in cells]).T
    return DetectionMatches(detections, matched & ~ignored, ignored)


def best_overlaps(truth: Split, found: Detections, *, by_class: bool) -> tuple[Array, Array]:
    """[G] Each object's highest IoU with a box, of its own class if `by_class`, and that box."""
    best_iou = np.zeros(len(truth.labels))
    best_box = np.full(len(truth.labels), -1)
    for boxes, objects, iou in _overlaps(truth, found):
        if by_class:
            iou = iou * (found.labels[boxes, None] == truth.labels[objects])
        best_iou[objects] = iou.max(axis=0)
        best_box[objects] = boxes.start + iou.argmax(axis=0)
    return best_iou, best_box


def _overlaps(truth: Split, found: Detections) -> Iterator[tuple[slice, slice, Array]]:
    """For each image that has both: its R boxes, its G objects and their IoU [R, G]."""
    starts = np.searchsorted(found.images, np.arange(len(truth) + 1))
    for image in np.intersect1d(truth.images, np.flatnonzero(np.diff(starts))):
        boxes = slice(*starts[image : image + 2])
        objects = slice(*truth.starts[image : image + 2])
        yield boxes, objects, bbox_iou(found.xywh[boxes], truth.xywh[objects], truth.crowd[objects])


def _best_of_each_class(detections: Detections, count: int) -> Detections:
    """In each image."""
    groups = detections.images * (detections.labels.max(initial=0) + 1) + detections.labels
    order = np.argsort(groups, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return detections.subset(np.sort(order[ranks < count]))
