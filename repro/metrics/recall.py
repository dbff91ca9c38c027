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
SIZE_BUCKETS = {
    "s": (0, 32**2),
    "m": (32**2, 96**2),
    "l": (96**2, 1e10),
}  # both ends included, as in COCO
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
        hits = (self.matched(count, wanted)[1][:, None] >= IOU_THRESHOLDS).sum(axis=0)
        return (100 * hits / wanted.sum()).tolist()

    def matched(self, count: int, wanted: Array) -> tuple[Array, Array]:
        """Those of the `wanted` objects that get one of their image's best `count` proposals, and at what IoU."""
        iou, object_, proposal, rank = self.pairs
        left, taken = (
            np.flatnonzero(wanted[object_] & (rank < count)),
            [np.zeros(0, dtype=np.int64)],
        )
        # A pair that is the best left for both its object and its proposal would be taken in its turn.
        while len(left):
            of_object, of_proposal = [
                np.unique(side[left], return_index=True)[1] for side in (object_, proposal)
            ]
            taken.append(left[np.intersect1d(of_object, of_proposal, assume_unique=True)])
            spent = [
                np.isin(side[left], side[taken[-1]], kind="table") for side in (object_, proposal)
            ]
            left = left[~(spent[0] | spent[1])]
        return object_[np.concatenate(taken)], iou[np.concatenate(taken)]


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
    # Of equal overlaps, the object's place in the image decides, not its place in the file.
    place = np.lexsort(truth.xywh.T).argsort()
    order = np.lexsort((place[columns[1]], -columns[0]))
    return _Pairs(*(column[order] for column in columns))
