"""A quick stand-in for a score: how well the best results fit a few hundred objects."""

import math
from typing import NamedTuple, Self

import numpy as np

from repro.data.results import ResultFile
from repro.data.split import Array, Split

_OBJECTS = 400
_MAX_PAIRS = 40_000


class Sample(NamedTuple):
    """N objects, each paired with the best results of its image: P pairs, sorted by object."""

    objects: Array  # [N] index into the truth
    starts: Array  # [N] where each object's pairs begin
    pair_objects: Array  # [P] index into the truth
    pair_results: Array  # [P] index into the result file

    @classmethod
    def draw(cls, truth: Split, results: ResultFile, positions: Array) -> Self:
        """`positions` gives the image that each image key of the results means, or -1."""
        key_of_image = np.full(len(truth) + 1, -1)  # the last place takes the unlisted keys
        key_of_image[positions] = np.arange(len(positions))
        candidates = np.flatnonzero(~truth.crowd & (key_of_image[truth.images] >= 0))
        objects = candidates[:: max(1, math.ceil(len(candidates) / _OBJECTS))]

        rows_by_key, key_starts = results.rows_by_image
        best_rows = {}
        for image in np.unique(truth.images[objects]).tolist():
            key = key_of_image[image]
            rows = rows_by_key[key_starts[key] : key_starts[key + 1]]
            # With many more results than objects, one would fit by chance.
            count = 2 * (truth.starts[image + 1] - truth.starts[image])
            best_rows[image] = rows[np.argsort(-results.scores[rows], kind="stable")[:count]]
        rows_of_objects = [best_rows[image] for image in truth.images[objects].tolist()]

        step = max(1, math.ceil(sum(map(len, rows_of_objects)) / _MAX_PAIRS))
        objects, rows_of_objects = objects[::step], rows_of_objects[::step]
        counts = np.array([len(rows) for rows in rows_of_objects], dtype=np.int64)
        pair_results = np.concatenate([np.zeros(0, dtype=np.int64), *rows_of_objects])
        return cls(objects, counts.cumsum() - counts, np.repeat(objects, counts), pair_results)

    def best(self, values: Array) -> Array:
        """[N] Each object's highest of the pairs' `values` [P]."""
        return np.maximum.reduceat(values, self.starts) if len(values) else np.zeros(0)

    def mean_best(self, values: Array) -> float:
        return float(self.best(values).sum() / max(1, len(self.objects)))


def fit(first: Array, second: Array) -> Array:
    """[P] About the share of COCO's IoU thresholds that two boxes pass. Both are [4, P], with rows
    x, y, width and height."""
    low = np.maximum(first[:2], second[:2])
    high = np.minimum(first[:2] + first[2:], second[:2] + second[2:])
    overlap = np.maximum(high - low, 0)
    shared = overlap[0] * overlap[1]
    union = first[2] * first[3] + second[2] * second[3] - shared
    return np.maximum(2 * shared / np.maximum(union, 1e-12) - 1, 0)


def fit_needed(given: float, objects: float, factor: float = 2) -> float:
    """The fit that another reading must pass to count as evidence. Among few objects, one of the
    many readings could do well by chance, so the margin grows as they get fewer."""
    return factor * given + 0.05 + 1.5 / math.sqrt(max(objects, 1))
