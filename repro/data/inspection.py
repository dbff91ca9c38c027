"""Finds a split's image files, and reads what their headers and last bytes tell."""

import hashlib
import os
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image

from repro.data.cache import cached, stamps
from repro.data.split import Array
from repro.errors import InputError
lazy from repro.data.images import read_image

MAX_IMAGE_PIXELS = 150_000_000
_MANY = 4000  # files: from here on, a cache and more processes pay
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}


class Facts(NamedTuple):
    """About one image file or, as arrays, about several."""

    fault: Array  # why it cannot be used; empty if it can
    stored: Array  # height and width, before any turning
    orientation: Array  # its EXIF tag; 1 is upright
    mode: Array  # Pillow's name for its kind of pixel
    ending: Array  # a hash of its length and last bytes
    dim: Array  # 16 bits of which it uses 12 at most; known only after decoding

    @property
    def upright(self) -> Array:
        return np.where((self.orientation >= 5)[..., None], self.stored[..., ::-1], self.stored)


def inspect_images(files: Array, *, decode: bool = False) -> Facts:
    """With `decode`, every pixel is read. Otherwise only files that seem cut short are."""

    def inspect() -> dict[str, Array]:
        one = partial(_inspect, decode=decode)
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor() as pool:
            rows = list(pool.map(one, files.tolist()))
        return {
            name: np.array(column)
            for name, column in zip(Facts._fields, zip(*rows, strict=True), strict=True)
        }

    many = len(files) >= _MANY and not decode
    return Facts(
        **cached(
            ["images", str(files[0])], _version(files) if many else "", inspect, worthwhile=many
        )
    )


def relocate(files: Array, folder: Path, every_name: Sequence[str]) -> Array:
    """Replace each file that is missing by the one in `folder` that has its base name, if nothing else has that
    name, on disk or among `every_name` that the annotations use."""
    on_disk = defaultdict(list)
    for parent, _, names in os.walk(folder):
        for name in names:
            on_disk[_base_name(name)].append(str(Path(parent, name)))
    uses = Counter(map(_base_name, set(every_name)))

    def found(file: str) -> str:
        matches = on_disk[_base_name(file)]
        return (
            matches[0]
            if len(matches) == 1 and uses[_base_name(file)] == 1 and not os.path.isfile(file)
            else file
        )

    return np.array([found(file) for file in files.tolist()])


def _version(files: Array) -> str:
    return hashlib.sha256(files.tobytes() + stamps(files.tolist()).tobytes()).hexdigest()


def _base_name(name: str) -> str:
    """Labelling servers escape names as in a URL, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", unquote(name)).replace("\\", "/").rpartition("/")[2]


def _ending(file: str) -> bytes:
    with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
        length = opened.seek(0, os.SEEK_END)
        opened.seek(max(0, length - 4096))
        return length.to_bytes(8) + opened.read(4096)


def _inspect(file: str, decode: bool) -> tuple[str, tuple[int, int], int, str, bytes, bool]:
    size, orientation, mode, ending, dim, fault = (0, 0), 1, "", b"", False, ""
    try:
        with Image.open(file) as image:
            size, mode, ending = (image.height, image.width), image.mode, _ending(file)
            if size[0] * size[1] > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            # Without the tag in its header, `getexif` would decode a PNG to look further. OpenCV ignores XMP.
            if "exif" in image.info or image.format == "TIFF":
                image.info.pop("xmp", None)
                tag = image.getexif().get(ExifTags.Base.Orientation, 1)
                orientation = int(tag) if tag in range(1, 9) else 1
            if (
                image.format == "TIFF"
            ):  # every decoder turns these, and Pillow gives the size once turned
                orientation = 1
            if decode or _END_MARKS.get(image.format or "", b"?" * 9) not in ending[8:]:
                brightest = read_image(file).max()
                dim = mode.startswith("I;16") and brightest < 16
    except Image.DecompressionBombError:
        fault = f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    except InputError:
        fault = "is damaged or cut short"
    except (OSError, ValueError, SyntaxError) as error:
        fault = getattr(error, "strerror", None) or "not a readable image"
    return fault, size, orientation, mode, hashlib.sha256(ending).digest()[:8], dim
