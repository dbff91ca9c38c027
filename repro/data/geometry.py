"""How large an image is inside the network, and where its boxes end up."""

import math
from collections.abc import Iterable

import numpy as np

from repro.data.split import Array
from repro.settings.recipe import Input

Size = tuple[int, int]  # height, width


def resized(size: Size, settings: Input) -> Size:
    scale = min(settings.short_side / min(size), settings.long_side / max(size))
    return max(1, int(size[0] * scale + 0.5)), max(1, int(size[1] * scale + 0.5))


def round_up(side: float) -> int:
    """To the backbone's stride."""
    return math.ceil(side / 32) * 32


def canvas(sizes: Iterable[Size], settings: Input) -> Size:
    """The smallest shape that the recipe allows and that holds all these resized images."""
    height, width = (round_up(max(sides)) for sides in zip(*sizes, strict=True))
    if settings.canvas_aspects is None:
        return height, width
    allowed = [round_up(settings.short_side * aspect) for aspect in settings.canvas_aspects]
    allowed.append(round_up(settings.long_side))
    canvas_height = min(side for side in allowed if side >= height)
    canvas_width = min(side for side in allowed if side >= width)
    return canvas_height, canvas_width


def box_scale(original: Size, size: Size) -> Array:
    """[4] The factors that take corners from the image file to the resized image."""
    return np.array([size[1] / original[1], size[0] / original[0]] * 2, dtype=np.float32)


def place_boxes(boxes: Array, original: Size, size: Size, flip: bool) -> Array:
    """Move boxes [G, 4] along with their image: resize, clip, then mirror."""
    height, width = size
    boxes = np.clip(
        boxes * box_scale(original, size), 0, np.array([width, height] * 2, dtype=np.float32)
    )
    if flip:
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    return boxes
