"""What a reader of scores should know about the boxes behind them."""

from collections.abc import Iterator

import numpy as np

from repro.data.split import Array, Detections, Split
from repro.errors import listing
from repro.metrics.recall import SIZE_BUCKETS, scored_objects


def object_counts(truth: Split) -> str:
    small, medium, large = (scored_objects(truth, size).sum() for size in SIZE_BUCKETS)
    return f"Objects: {small} small, {medium} medium, {large} large."


def cautions(truth: Split, found: Detections, *, proposals: bool) -> Iterator[str]:
    if len(missed := images_without_results(truth, images_with_results(found))):
        yield (
            f"{len(missed)} of {len(truth)} images have objects but no result, "
            "so all of those objects count as missed."
        )
    if not proposals and len(found.scores):
        is_found = np.bincount(found.labels, minlength=len(truth.classes)) > 0
        scored = np.unique(truth.labels[~truth.crowd])
        if never_found := truth.classes[scored[~is_found[scored]]].tolist():
            yield f"Classes with objects but no detection: {listing(never_found)}."
    same_group = (np.diff(found.images) == 0) & (np.diff(found.labels) == 0)
    ties = (same_group & (np.diff(found.scores) == 0)).sum()
    if ties > 0.1 * len(found.scores):
        yield (
            f"{ties} of {len(found.scores)} scores tie within their image, "
            "so their order in the file matters."
        )


def images_with_results(found: Detections) -> Array:
    return np.flatnonzero(np.bincount(found.images))


def images_without_results(truth: Split, covered: Array) -> Array:
    """The images that have objects and are not among the `covered` ones."""
    return np.setdiff1d(truth.images[~truth.crowd], covered)
