"""The other conventions, units and scales that boxes are written in.

Boxes are [4, P] here, and the sizes of their images [2, P], with width before height.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from repro.data.split import Array

_NETWORK_SIDES = (320, 416, 512, 640, 1024, 1280)
_AS_COCO = "[x, y, width, height]"
_CORNERS = "corners [x1, y1, x2, y2]"
_CENTRES = "centres [cx, cy, width, height]"

# Each gives x, y, width and height.
_CONVENTIONS: dict[str, Callable[[Array], Array]] = {
    _AS_COCO: lambda boxes: boxes,
    _CORNERS: lambda boxes: np.vstack([boxes[:2], boxes[2:] - boxes[:2]]),
    _CENTRES: lambda boxes: np.vstack([boxes[:2] - boxes[2:] / 2, boxes[2:]]),
    "corners [y1, x1, y2, x2]": lambda boxes: _CONVENTIONS[_CORNERS](boxes[[1, 0, 3, 2]]),
    "[y, x, height, width]": lambda boxes: boxes[[1, 0, 3, 2]],
}
_SHARES = {"fractions of the image": 1, "percent of the image": 100}


class BoxReading(NamedTuple):
    meaning: str  # what the boxes are, if this reading is the right one
    objects: Array
    results: Array
    of_truth: bool = False  # whether it is the truth that is read in another way


def box_readings(objects: Array, results: Array, sizes: Array) -> Iterator[BoxReading]:
    """The plainest first. A size that is not known is 0."""
    for convention, to_xywh in _CONVENTIONS.items():
        for meaning, boxes in _in_units(convention, to_xywh(results), sizes):
            yield BoxReading(meaning, objects, boxes)
    for convention in (_AS_COCO, _CORNERS, _CENTRES):
        for meaning, boxes in _in_units(convention, _CONVENTIONS[convention](objects), sizes):
            yield BoxReading(meaning, boxes, results, of_truth=True)
    for convention in (_AS_COCO, _CORNERS, _CENTRES):
        boxes = _CONVENTIONS[convention](results)
        for scale, rescaled in _at_other_scales(objects, boxes, sizes):
            yield BoxReading(f"{convention} {scale}", objects, rescaled)
    for side in _NETWORK_SIDES:
        longest = sizes.max(axis=0)
        boxes = results * longest / side
        boxes[:2] -= (longest - sizes) / 2
        meaning = f"{_AS_COCO} in an image resized and padded to {side}x{side}"
        yield BoxReading(meaning, objects, boxes)


def _in_units(convention: str, boxes: Array, sizes: Array) -> Iterator[tuple[str, Array]]:
    if convention != _AS_COCO:
        yield convention, boxes
    for unit, whole in _SHARES.items():
        if boxes.max() <= 2 * whole:
            yield f"{convention} in {unit}", boxes * np.vstack([sizes, sizes]) / whole


def _at_other_scales(objects: Array, results: Array, sizes: Array) -> Iterator[tuple[str, Array]]:
    """The results as if they were left in the pixels of a resized image, of whatever size."""
    object_ends = objects[:2] + objects[2:]
    result_ends = results[:2] + results[2:]
    # A box's size over its far corner is the same at every scale, so it picks the likely pairs.
    with np.errstate(all="ignore"):
        likeness = np.log(results[2:] / result_ends * object_ends / objects[2:])
        likely = (np.abs(likeness) < 0.15).all(axis=0) & (result_ends > 0).all(axis=0)
    likely &= (object_ends > 0).all(axis=0)
    if not likely.any():
        return
    ratios = result_ends[:, likely] / object_ends[:, likely]

    factor = _commonest(ratios.ravel())
    yield f"at {factor:.3g} times the scale of the annotations", results / factor
    if not sizes.all():
        return
    for name, sides in (("longer", sizes.max(axis=0)), ("shorter", sizes.min(axis=0))):
        side = _commonest((ratios * sides[likely]).ravel())
        yield f"in an image resized to a {name} side of about {side:.0f}", results * sides / side
    width, height = map(_commonest, ratios * sizes[:, likely])
    factors = sizes / [[width], [height]]
    scale = f"in an image stretched to about {width:.0f}x{height:.0f}"
    yield scale, results * np.vstack([factors, factors])


def _commonest(values: Array) -> float:
    """The middle of the 4% range that holds the most of the positive `values`."""
    values = np.sort(values)
    ends = np.searchsorted(values, 1.04 * values, side="right")
    start = np.argmax(ends - np.arange(len(values)))
    return float(values[(start + ends[start]) // 2])
