"""Average recall of proposals by best-pair matching, as the model zoos report it.

The object and the proposal with the highest IoU are paired and removed, again and again. Scores only choose
which proposals take part. Classes play no part, and objects are pooled over the data set.
"""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from repro.data.split import Array, Detections, Split

Scores = dict[str, float | None]  # in points; None where no object falls in a bucket

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZE_BUCKETS = {"s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}  # both ends included, as in COCO
PROPOSAL_COUNTS = (10, 30, 100, 300, 1000)


class _Pairs(NamedTuple):
    """Every object and proposal that overlap enough to count, from the highest IoU down."""

    iou: Array
    object: Array
    proposal: Array
    rank: Array  # of the proposal within its image


class BestPairRecall:
    def __init__(self, truth: Split, proposals: Detections) -> None:
        self.truth, self.pairs = truth, _overlapping_pairs(truth, proposals)

    def scores(self) -> Scores:
        by_size = {f"AR1000{size}": self.average(1000, size) for size in SIZE_BUCKETS}
        return {"AR100": self.average(100), "AR1000": self.average(1000), **by_size}

    def average(self, count: int, size: str | None = None) -> float | None:
        recalls = self.by_threshold(count, size)
        return sum(recalls) / len(recalls) if recalls else None

    def by_threshold(self, count: int, size: str | None = None) -> list[float]:
        """Recall in points at each IoU threshold, from `count` proposals an image. Empty if there is no object."""
        low, high = SIZE_BUCKETS[size] if size else (-np.inf, np.inf)
        wanted = ~self.truth.crowd & (self.truth.areas >= low) & (self.truth.areas <= high)
        if not wanted.any():
            return []
        taking_part = wanted[self.pairs.object] & (self.pairs.rank < count)
        found: dict[int, float] = {}
        spent: set[int] = set()
        for iou, object_, proposal in zip(*(column[taking_part].tolist() for column in self.pairs[:3]), strict=True):
            if object_ not in found and proposal not in spent:
                found[object_] = iou
                spent.add(proposal)
        hits = (np.array(list(found.values()))[:, None] >= IOU_THRESHOLDS).sum(axis=0)
        return (100 * hits / wanted.sum()).tolist()


def _overlapping_pairs(truth: Split, proposals: Detections) -> _Pairs:
    starts = np.searchsorted(proposals.images, np.arange(len(truth) + 1))
    nothing = np.zeros(0, dtype=np.int64)
    found = [(np.zeros(0), nothing, nothing, nothing)]
    for image in np.intersect1d(truth.images, np.flatnonzero(np.diff(starts))):
        first_object, first_proposal = truth.starts[image], starts[image]
        objects = truth.xywh[first_object : truth.starts[image + 1]]
        best = proposals.xywh[first_proposal : starts[image + 1]][: PROPOSAL_COUNTS[-1]]
        iou = coco_mask.iou(best, objects, [0] * len(objects)).T
        object_, rank = np.nonzero(iou >= IOU_THRESHOLDS[0])
        found.append((iou[object_, rank], first_object + object_, first_proposal + rank, rank))
    columns = [np.concatenate(column) for column in zip(*found, strict=True)]
    order = np.argsort(-columns[0], kind="stable")
    return _Pairs(*(column[order] for column in columns))
