"""Finds a split's image files, and reads what their headers and last bytes tell."""

import hashlib
import os
import struct
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from repro.data.cache import cached, stamps
from repro.data.geometry import Size
from repro.data.images import read_image
from repro.data.place import base_name
from repro.data.split import Array
from repro.errors import InputError

MAX_IMAGE_PIXELS = 150_000_000
_CACHED_FROM_FILES = 4000
_FILES_PER_TASK = 32
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}
_END_BYTES = 4096  # cameras pad a file after its end mark

# JPEG's markers
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_EXIF_MARKER = 0xE1
_SKIPPED_MARKERS = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))  # tables, comments and metadata
_JPEG_MODES = {1: "L", 3: "RGB", 4: "CMYK"}  # by the number of channels


class Facts(NamedTuple):
    """About I image files."""

    fault: Array  # [I] why it cannot be used; empty if it can
    stored: Array  # [I, 2] height and width, before any turning
    orientation: Array  # [I] its EXIF tag; 1 is upright
    mode: Array  # [I] Pillow's name for its kind of pixel

    @property
    def upright(self) -> Array:
        return np.where((self.orientation >= 5)[..., None], self.stored[..., ::-1], self.stored)


class _Header(NamedTuple):
    size: Size = (0, 0)
    orientation: int = 1
    mode: str = ""
    format: str = ""


def inspect_images(files: Array, *, decode: bool = False) -> Facts:
    """With `decode`, every pixel is read. Otherwise only files that seem cut short are."""

    def inspect_batch(batch: Sequence[str]) -> list[tuple[str, _Header]]:
        return [_inspect(file, decode) for file in batch]

    def inspect_all() -> dict[str, Array]:
        batches = batched(files.tolist(), _FILES_PER_TASK, strict=False)
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor() as pool:
            rows = list(chain.from_iterable(pool.map(inspect_batch, batches)))
        return {
            "fault": np.array([fault for fault, _ in rows]),
            "stored": np.array([header.size for _, header in rows]),
            "orientation": np.array([header.orientation for _, header in rows]),
            "mode": np.array([header.mode for _, header in rows]),
        }

    many = len(files) >= _CACHED_FROM_FILES and not decode
    version = _version(files) if many else ""
    return Facts(**cached(["images", str(files[0])], version, inspect_all, worthwhile=many))


def relocate(files: Array, folder: Path, every_name: Sequence[str]) -> Array:
    """Replace each file that is missing by the one in `folder` that has its base name, if nothing
    else has that name, on disk or among `every_name` that the annotations use."""
    missing = np.flatnonzero(~stamps(files.tolist()).any(axis=1))
    if not len(missing):
        return files
    on_disk = defaultdict(list)
    for parent, _, names in os.walk(folder):
        for name in names:
            on_disk[base_name(name)].append(str(Path(parent, name)))
    uses = Counter(map(base_name, set(every_name)))

    found = files.tolist()
    for image in missing:
        name = base_name(found[image])
        if len(on_disk[name]) == 1 and uses[name] == 1:
            found[image] = on_disk[name][0]
    return np.array(found)


def _version(files: Array) -> str:
    return hashlib.sha256(files.tobytes() + stamps(files.tolist()).tobytes()).hexdigest()


def _inspect(path: str, decode: bool) -> tuple[str, _Header]:
    """Why the file cannot be used, if it cannot, and its header."""
    header = _Header()
    try:
        with open(path, "rb", buffering=_END_BYTES) as file:  # noqa: PTH123  (a Path is slow)
            header = _jpeg_header(file) or _any_header(file, path)
            if header.size[0] * header.size[1] > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if decode or not _has_end_mark(file, header.format):
                read_image(path)
    except Image.DecompressionBombError:
        return f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels", header
    except InputError:
        return "is damaged or cut short", header
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        return getattr(error, "strerror", None) or "not a readable image", header
    return "", header


def _has_end_mark(file: BinaryIO, format_: str) -> bool:
    length = file.seek(0, os.SEEK_END)
    file.seek(max(0, length - _END_BYTES))
    return format_ in _END_MARKS and _END_MARKS[format_] in file.read(_END_BYTES)


def _jpeg_header(file: BinaryIO) -> _Header | None:
    """None unless it is an ordinary JPEG. Pillow parses every table on the way to the size, in
    Python, which for a large data set takes several times as long as skipping them."""
    if file.read(2) != b"\xff\xd8":
        return None
    orientation = None
    while len(start := file.read(4)) == 4:
        escape, marker, length = struct.unpack(">BBH", start)
        if escape != 0xFF or length < 2:
            break
        if marker in _FRAME_MARKERS:
            bits, height, width, channels = struct.unpack(">BHHB", file.read(6))
            if bits != 8 or channels not in _JPEG_MODES or not (height and width):
                break
            return _Header((height, width), orientation or 1, _JPEG_MODES[channels], "JPEG")
        if marker not in _SKIPPED_MARKERS:
            break
        if marker == _EXIF_MARKER and orientation is None:
            if (segment := file.read(length - 2)).startswith(b"Exif\0\0"):
                exif = Image.Exif()
                try:
                    exif.load(segment)
                except SyntaxError, struct.error:  # damaged metadata, which decoders pass over
                    continue
                orientation = _orientation(exif)
        else:
            file.seek(length - 2, os.SEEK_CUR)
    return None


def _any_header(file: BinaryIO, path: str) -> _Header:
    file.seek(0)
    is_tiff = file.read(2) in (b"II", b"MM")
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        if not is_tiff:
            raise
        height, width, _ = read_image(path).shape  # Pillow opens no TIFF of float colours
        return _Header((height, width), mode="F", format="TIFF")
    orientation = 1
    # Every decoder turns a TIFF, and Pillow gives its size once turned. Without the tag in its
    # header, `getexif` would decode a PNG to look further.
    if "exif" in image.info and not is_tiff:
        image.info.pop("xmp", None)  # OpenCV ignores it
        orientation = _orientation(image.getexif())
    return _Header((image.height, image.width), orientation, image.mode, image.format or "")


def _orientation(exif: Image.Exif) -> int:
    tag = exif.get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1
