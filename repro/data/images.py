"""Image files to pixels, with the decoder and resizer that MMDetection uses."""

import numpy as np
lazy import cv2

from repro.data.geometry import Size
from repro.data.split import Array
from repro.errors import InputError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"}
)
HEADER_BYTES = 25  # up to a PNG's number of bits
_SENSOR_BITS = (8, 10, 12, 14, 16)


def read_image(file: str, annotated: Size | None = None) -> Array:
    """[H, W, 3] 8-bit RGB, turned upright by its EXIF tag, unless the `annotated` size shows that
    the labeller saw it unturned. An image of yet another size is stretched to that one."""
    content = np.fromfile(file, dtype=np.uint8)
    pixels = _decode(content) if content.size else None
    if pixels is None:
        raise InputError(f"{file} is damaged or is not an image.")
    if annotated is None or pixels.shape[:2] == annotated:
        return pixels
    unturned = _decode(content, cv2.IMREAD_IGNORE_ORIENTATION)
    if unturned is not None and unturned.shape != pixels.shape:
        is_tall = unturned.shape[0] > unturned.shape[1]
        if is_tall == (annotated[0] > annotated[1]):
            pixels = unturned
    return cv2.resize(pixels, annotated[::-1], interpolation=cv2.INTER_AREA)


def place_image(pixels: Array, size: Size, flip: bool, canvas: Array) -> None:
    """Resize, mirror and write `pixels` into the top left of `canvas` [H, W, 3]."""
    pixels = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_LINEAR)
    canvas[: size[0], : size[1]] = cv2.flip(pixels, 1) if flip else pixels


def surely_eight_bit(header: bytes) -> bool:
    """From the first `HEADER_BYTES` of a file."""
    is_png = header.startswith(b"\x89PNG")
    return header.startswith(b"\xff\xd8") or (is_png and header[24:25] != b"\x10")


def to_eight_bit(pixels: Array) -> Array:
    """A file does not say what value is white: a 12-bit camera's pixels are stored in 16 bits, and
    floats run to 1 or to 255. So it is the usual one that the brightest pixel comes within a
    quarter of. If there is none, the image is stretched from its darkest to its brightest value."""
    if pixels.dtype == np.uint8:
        return pixels
    is_float = pixels.dtype.kind == "f"
    values = pixels[np.isfinite(pixels)] if is_float else pixels
    if not values.size:
        return np.zeros(pixels.shape, dtype=np.uint8)
    darkest, brightest = float(values.min()), float(values.max())
    whites = [1, *(2**bits - 1 for bits in _SENSOR_BITS)]
    white = next((white for white in whites if white / 4 <= brightest <= white), None)
    if white and darkest >= 0:
        if not is_float and white > 1:
            return (pixels >> (white.bit_length() - 8)).astype(np.uint8)
        darkest, brightest = 0, white
    scaled = (pixels.astype(np.float32) - darkest) * (255 / ((brightest - darkest) or 1))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _decode(content: Array, flags: int = 0) -> Array | None:
    if surely_eight_bit(content[:HEADER_BYTES].tobytes()):
        return cv2.imdecode(content, flags | cv2.IMREAD_COLOR_RGB)
    pixels = cv2.imdecode(content, flags | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        return None
    conversion = cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB
    return cv2.cvtColor(to_eight_bit(pixels), conversion)
