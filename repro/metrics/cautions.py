"""What a reader of scores should know about the boxes behind them."""

from collections.abc import Iterator

import numpy as np

from repro.data.split import Array, Detections, Split
from repro.metrics.coco import DETECTIONS_CAP
from repro.metrics.recall import SIZE_BUCKETS


def cautions(truth: Split, found: Detections, *, proposals: bool) -> Iterator[str]:
    areas = truth.areas[~truth.crowd]
    counts = {
        size: int(((areas >= low) & (areas <= high)).sum())
        for size, (low, high) in SIZE_BUCKETS.items()
    }
    yield "Objects: {s} small, {m} medium, {l} large.".format(**counts)
    if not proposals and len(crowded := beyond_the_cap(truth)):
        yield f"{len(crowded)} images hold more objects of a class than the {DETECTIONS_CAP} detections that count."
    tied = (
        (np.diff(found.scores) == 0) & (np.diff(found.images) == 0) & (np.diff(found.labels) == 0)
    )
    if tied.sum() > 0.1 * len(found.scores):
        yield f"{tied.sum()} of {len(found.scores)} scores tie within their image, so their order in the file matters."


def beyond_the_cap(truth: Split) -> Array:
    """The images in which even a perfect detector would miss objects."""
    pairs, counts = np.unique(truth.images * len(truth.classes) + truth.labels, return_counts=True)
    return np.unique(pairs[counts > DETECTIONS_CAP] // len(truth.classes))
