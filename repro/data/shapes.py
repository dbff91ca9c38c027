"""The upright box around a polygon, a mask or a turned rectangle."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import hotcoco

type Box = tuple[float, float, float, float]  # x, y, width, height


def box_of_points(coordinates: Sequence[float]) -> Box:
    """From x1, y1, x2, y2 and so on."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def box_of_segmentation(segmentation: Any) -> Box | None:
    """Of COCO's polygons or run-length mask. None if it is neither."""
    try:
        if isinstance(segmentation, dict):
            if isinstance(segmentation["counts"], list):
                segmentation = hotcoco.mask.frPyObjects(segmentation, *segmentation["size"])
            x, y, width, height = np.ravel(hotcoco.mask.toBbox(segmentation)).tolist()
            return x, y, width, height
        polygons = [np.asarray(polygon, dtype=float).ravel() for polygon in segmentation]
        return box_of_points(np.concatenate(polygons).tolist())
    except KeyError, TypeError, ValueError, OverflowError:
        return None


def box_of_turned(box: Box, degrees: float) -> Box:
    """CVAT stores a turned rectangle as it was before it turned about its centre."""
    x, y, width, height = box
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    # Rounded, so that a right angle gives whole pixels.
    new_width = round(width * cosine + height * sine, 6)
    new_height = round(width * sine + height * cosine, 6)
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height
