"""Stored proposals: a memory-mapped .npy of [images, proposals, 4] corners, best first.

Each corner is 16 bits of its image's width or height. That is 0.01 px on a COCO image, and 1.9 GB
for train2017.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from repro.data.split import Array, Split
from repro.files import atomic

_FULL_SCALE = 65535


def write_proposals(path: Path, split: Split, per_image: Iterable[Array], count: int) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        header = {"descr": "<u2", "fortran_order": False, "shape": (len(split), count, 4)}
        np.lib.format.write_array_header_1_0(file, header)
        for image, boxes in zip(range(len(split)), per_image, strict=True):
            stored = np.zeros((count, 4), dtype="<u2")
            stored[: len(boxes)] = np.clip(np.round(boxes / _unit(split, image)), 0, _FULL_SCALE)
            file.write(stored.tobytes())


def read_proposals(path: Path, split: Split, image: int, count: int) -> Array:
    """[R, 4] The best `count` proposals of one image, in the pixels of its file."""
    stored = np.load(path, mmap_mode="r")[image, :count]
    present = (stored[:, 2:] > stored[:, :2]).all(axis=1)
    return (stored[present] * _unit(split, image)).astype(np.float32)


def scattered_boxes(split: Split, image: int, count: int) -> Array:
    """[count, 4] Stand-ins for an RPN's proposals: from close copies of the objects to anywhere."""
    rng, frame = np.random.default_rng(image), np.tile(split.sizes[image, ::-1], 2)
    objects = np.vstack([split.objects(image)[0], [0, 0, *frame[:2]]])
    boxes = objects[rng.integers(len(objects), size=count)]
    boxes += rng.normal(0, rng.uniform(0, 0.6, (count, 1)), (count, 4)) * np.tile(
        boxes[:, 2:] - boxes[:, :2], 2
    )
    return np.sort(np.clip(boxes, 0, frame).reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def _unit(split: Split, image: int) -> Array:
    return np.tile(split.sizes[image, ::-1], 2) / _FULL_SCALE
