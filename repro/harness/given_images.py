"""An image as a program holds it, turned into the pixels that a model takes."""

import os

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from repro.data.images import read_image, to_eight_bit
from repro.data.split import Array
from repro.errors import InputError

type GivenImage = str | os.PathLike[str] | Image.Image | Array | Tensor

_CHANNEL_COUNTS = (1, 3, 4)  # grey, RGB and RGBA
# Floats that pass 1 but not this may be a dark image out of 255, or a brightened one out of 1.
_SURELY_OUT_OF_255 = 16


def as_pixels(image: GivenImage) -> Array:
    """[H, W, 3] 8-bit RGB. Raises InputError rather than guess."""
    match image:
        case str() | os.PathLike():
            return _from_file(os.fspath(image))
        case Image.Image():
            pixels = _from_pillow(image)
        case Tensor():
            values = image.detach().cpu()
            pixels = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
        case np.ndarray():
            pixels = image
        case _:
            raise InputError(
                "An image must be a path, a PIL image, an array or a tensor, "
                f"not {type(image).__name__}."
            )
    return np.ascontiguousarray(_as_eight_bit(_as_rgb(pixels)))


def _from_file(file: str) -> Array:
    try:
        return read_image(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def _from_pillow(image: Image.Image) -> Array:
    """As its file would be read: upright, and with deep pixels scaled, which `convert` clips."""
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):
        return to_eight_bit(np.asarray(upright))[..., None].repeat(3, axis=2)
    return np.asarray(upright.convert("RGB"))


def _as_rgb(pixels: Array) -> Array:
    """[H, W, 3] from [H, W], [H, W, C] or [C, H, W]."""
    shape = list(pixels.shape)
    if pixels.ndim == 4:
        raise InputError(f"Shape {shape} is a batch. Pass its images as a list: list(batch).")
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise InputError(f"An image has shape [H, W], [H, W, C] or [C, H, W], not {shape}.")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif shape[2] != 3:  # [H, W, 3] is always read as that
        channels_first = shape[0] in _CHANNEL_COUNTS
        channels_last = shape[2] in _CHANNEL_COUNTS
        if channels_first == channels_last:
            raise InputError(f"Cannot tell which axis of {shape} is the colours. Pass [H, W, 3].")
        if channels_first:
            pixels = np.moveaxis(pixels, 0, 2)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def _as_eight_bit(pixels: Array) -> Array:
    if pixels.dtype in (np.uint8, np.uint16):
        return to_eight_bit(pixels)
    remedy = "Pass uint8 pixels, or floats from 0 to 1, that are not normalised."
    if pixels.dtype.kind not in "iuf":
        raise InputError(f"Pixels cannot be {pixels.dtype}. {remedy}")
    darkest = pixels.min()
    brightest = pixels.max()
    if darkest >= 0 and brightest <= 255:  # which NaN fails
        if pixels.dtype.kind == "f" and brightest <= 1:
            return (255 * pixels.astype(np.float32)).round().astype(np.uint8)
        if brightest >= _SURELY_OUT_OF_255 or (pixels == pixels.round()).all():
            return pixels.round().astype(np.uint8)
    raise InputError(
        f"Cannot tell what is black and white in pixels from {darkest:g} to {brightest:g}. {remedy}"
    )
