"""Average recall by the size of the objects, and which level of a pyramid finds which size."""

import numpy as np
from pydantic import BaseModel

from repro.data.split import Array, Split

# Where one bin ends and the next begins: the square root of an object's area, in pixels
SIDE_EDGES = (8, 16, 32, 64, 128, 256, 512)


class RecallBySize(BaseModel, frozen=True):
    """Each list has a value for each bin of sizes. Recall is in points, and 0 in an empty bin."""

    objects: list[int]
    recall: list[float]
    by_level: dict[int, list[float]] = {}  # each level's part of `recall`, if levels are known


def recall_by_size(
    truth: Split, recalled: Array, finders: Array, levels: Array | None
) -> RecallBySize:
    """`recalled` and `finders` [G] are as `BestPairRecall.by_object` gives them, and `levels` [D]
    has the level of each proposal."""
    bins = np.digitize(np.sqrt(truth.areas), SIDE_EDGES)
    objects = np.bincount(bins[~truth.crowd], minlength=len(SIDE_EDGES) + 1)

    def recall_from(chosen: Array) -> list[float]:
        totals = np.bincount(bins[chosen], recalled[chosen], minlength=len(objects))
        recall = 100 * totals / np.maximum(objects, 1)
        return recall.round(3).tolist()

    found = np.flatnonzero(finders >= 0)
    by_level = {}
    if levels is not None:
        for level in np.unique(levels).tolist():
            by_level[level] = recall_from(found[levels[finders[found]] == level])
    return RecallBySize(objects=objects.tolist(), recall=recall_from(found), by_level=by_level)
