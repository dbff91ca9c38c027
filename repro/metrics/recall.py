"""Average recall of proposals by best-pair matching, as the model zoos report it.

The object and the proposal with the highest IoU are paired and removed, again and again. Scores
only choose which proposals take part. Classes play no part, and objects are pooled over the split.
"""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from repro.data.split import Array, Detections, Split
from repro.metrics.caps import Caps, caps_for

Scores = dict[str, float | None]  # in points; None where no object falls in a bucket

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# Areas, with both ends included, as in COCO
SIZE_BUCKETS = {"s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}
PROPOSAL_COUNTS = (10, 30, 100, 300, 1000)


class _Pairs(NamedTuple):
    """Every object and proposal that overlap enough to count, from the highest IoU down."""

    iou: Array
    objects: Array
    proposals: Array
    ranks: Array  # of each proposal within its image


class BestPairRecall:
    """Unless they are given, the caps fit the truth."""

    def __init__(self, truth: Split, proposals: Detections, caps: Caps | None = None) -> None:
        self.truth = truth
        self.caps = caps or caps_for(truth)
        self.pairs = _overlapping_pairs(truth, proposals, self.caps.proposals)

    def scores(self) -> Scores:
        cap = self.caps.proposals
        by_size = {f"AR1000{size}": self.average(cap, size) for size in SIZE_BUCKETS}
        return {"AR100": self.average(100), "AR1000": self.average(cap), **by_size}

    def average(self, count: int, size: str | None = None) -> float | None:
        recalls = self.by_threshold(count, size)
        return sum(recalls) / len(recalls) if recalls else None

    def by_threshold(self, count: int, size: str | None = None) -> list[float]:
        """Recall in points at each IoU threshold, from `count` proposals an image. It is empty if
        there is no object."""
        wanted = scored_objects(self.truth, size)
        if not wanted.any():
            return []
        _, iou = self.matched(count, wanted)
        hits = (iou[:, None] >= IOU_THRESHOLDS).sum(axis=0)
        return (100 * hits / wanted.sum()).tolist()

    def matched(self, count: int, wanted: Array) -> tuple[Array, Array]:
        """Those of the `wanted` objects that get one of their image's best `count` proposals, and
        at what IoU."""
        taken = self._taken_pairs(count, wanted)
        return self.pairs.objects[taken], self.pairs.iou[taken]

    def by_object(self, size: str | None = None) -> tuple[Array, Array]:
        """[G] The share of the IoU thresholds at which each object of that size is found, and the
        proposal that finds it, or -1."""
        taken = self._taken_pairs(self.caps.proposals, scored_objects(self.truth, size))
        objects = self.pairs.objects[taken]
        recalled = np.zeros(len(self.truth.labels))
        recalled[objects] = (self.pairs.iou[taken, None] >= IOU_THRESHOLDS).mean(axis=1)
        finders = np.full(len(recalled), -1)
        finders[objects] = self.pairs.proposals[taken]
        return recalled, finders

    def _taken_pairs(self, count: int, wanted: Array) -> Array:
        _, objects, proposals, ranks = self.pairs
        left = np.flatnonzero(wanted[objects] & (ranks < count))
        rounds = [np.zeros(0, dtype=np.int64)]
        # A pair that is the best left for both its object and its proposal would be taken in its
        # turn, so all such pairs are taken at once.
        while len(left):
            _, best_of_object = np.unique(objects[left], return_index=True)
            _, best_of_proposal = np.unique(proposals[left], return_index=True)
            taken = left[np.intersect1d(best_of_object, best_of_proposal, assume_unique=True)]
            rounds.append(taken)
            object_spent = np.isin(objects[left], objects[taken], kind="table")
            proposal_spent = np.isin(proposals[left], proposals[taken], kind="table")
            left = left[~(object_spent | proposal_spent)]
        return np.concatenate(rounds)


def scored_objects(truth: Split, size: str | None = None) -> Array:
    """[G] Those that are no crowd, of one size bucket or of all."""
    low, high = SIZE_BUCKETS[size] if size else (-np.inf, np.inf)
    return ~truth.crowd & (truth.areas >= low) & (truth.areas <= high)


def recall_on_part(scores: Scores, truth: Split, part: Split) -> Scores:
    """AR on a `part` of the truth that holds every proposal: the same hits, of fewer objects."""
    rescaled: Scores = {}
    for name, score in scores.items():
        size = name[-1] if name[-1] in SIZE_BUCKETS else None
        in_all = int(scored_objects(truth, size).sum())
        in_part = int(scored_objects(part, size).sum())
        rescaled[name] = score * in_all / in_part if score is not None and in_part else None
    return rescaled


def _overlapping_pairs(truth: Split, proposals: Detections, cap: int) -> _Pairs:
    starts = np.searchsorted(proposals.images, np.arange(len(truth) + 1))
    nothing = np.zeros(0, dtype=np.int64)
    found = [(np.zeros(0), nothing, nothing, nothing)]
    for image in np.intersect1d(truth.images, np.flatnonzero(np.diff(starts))):
        first_object, first_proposal = truth.starts[image], starts[image]
        boxes = truth.xywh[first_object : truth.starts[image + 1]]
        best = proposals.xywh[first_proposal : starts[image + 1]][:cap]
        iou = coco_mask.iou(best, boxes, [0] * len(boxes)).T
        rows, ranks = np.nonzero(iou >= IOU_THRESHOLDS[0])
        found.append((iou[rows, ranks], first_object + rows, first_proposal + ranks, ranks))
    pairs = _Pairs(*(np.concatenate(column) for column in zip(*found, strict=True)))
    # Of equal overlaps, the object's place in the image decides, not its place in the file.
    place = np.lexsort(truth.xywh.T).argsort()
    order = np.lexsort((place[pairs.objects], -pairs.iou))
    return _Pairs(*(column[order] for column in pairs))
