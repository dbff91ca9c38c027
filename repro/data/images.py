"""Image files to pixels, with the decoder and resizer that MMDetection uses."""

import cv2
import numpy as np

from repro.data.geometry import Size
from repro.data.split import Array
from repro.errors import InputError


def read_image(file: str, annotated: Size | None = None) -> Array:
    """[H, W, 3] 8-bit RGB, turned upright by its EXIF tag, unless the `annotated` size shows that the labeller
    saw it unturned. An image of yet another size is stretched to that one."""
    content = np.fromfile(file, dtype=np.uint8)
    pixels = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB) if content.size else None
    if pixels is None:
        raise InputError(f"{file} is damaged or is not an image.")
    if annotated is None or pixels.shape[:2] == annotated:
        return pixels
    unturned = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    if unturned is not None and (unturned.shape[0] > unturned.shape[1]) == (
        annotated[0] > annotated[1]
    ):
        pixels = unturned if unturned.shape != pixels.shape else pixels
    return cv2.resize(pixels, annotated[::-1], interpolation=cv2.INTER_AREA)


def place_image(pixels: Array, size: Size, flip: bool, canvas: Array) -> None:
    """Resize, mirror and write `pixels` into the top left of `canvas` [H, W, 3]."""
    pixels = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR)
    canvas[: size[0], : size[1]] = cv2.flip(pixels, 1) if flip else pixels
