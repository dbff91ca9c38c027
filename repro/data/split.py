"""A split of a data set, and a detector's answers on it, as flat arrays.

Flat, because forked loader workers would otherwise each end up with a copy of every annotation.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from repro.files import atomic

Array = NDArray[Any]


class ImageDetections(NamedTuple):
    """What a model finds in one image, best first, in the pixels of the image file."""

    boxes: Array  # [R, 4] float32 corners
    scores: Array  # [R]
    labels: Array  # [R] class indices; all 0 for proposals


@dataclass(frozen=True)
class _Arrays:
    def save(self, path: Path) -> None:
        with atomic(path) as partial:
            np.savez(partial, **{field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**arrays)


@dataclass(frozen=True)
class Split(_Arrays):
    """I images with G objects in all, sorted by image. Inside, both are known by position only."""

    files: Array  # [I] text
    image_ids: (
        Array  # [I] the user's ids as JSON text: they may be strings, or too large for an int64
    )
    sizes: Array  # [I, 2] height, width
    classes: Array  # [K] names
    class_ids: Array  # [K] the user's ids as JSON text
    images: Array  # [G] index of each object's image
    xywh: Array  # [G, 4] float64, exactly as annotated, for scoring
    labels: Array  # [G] index into `classes`
    areas: Array  # [G] decides the size bucket; in COCO it is the mask's
    crowd: Array  # [G] bool

    def __len__(self) -> int:
        return len(self.files)

    def stored_in(self, folder: Path, name: str) -> Path:
        """The file that holds this very split, written unless it is there."""
        content = hashlib.sha256()
        for field in fields(self):
            content.update(getattr(self, field.name).tobytes())
        if not (path := folder / f"{name}-{content.hexdigest()[:10]}.npz").exists():
            self.save(path)
        return path

    def size_of(self, image: int) -> tuple[int, int]:
        height, width = self.sizes[image].tolist()
        return height, width

    @cached_property
    def starts(self) -> Array:
        return np.searchsorted(self.images, np.arange(len(self) + 1))

    @cached_property
    def trainable(self) -> Array:
        """[G] False for crowds, and for boxes under a pixel or wholly outside their image."""
        start, side = self.xywh[:, :2], self.xywh[:, 2:]
        frame = np.where(self.sizes, self.sizes, np.inf)[
            self.images, ::-1
        ]  # a size that is not yet known is 0 by 0
        visible = np.minimum(start + side, frame) - np.maximum(start, 0)
        return ~self.crowd & (side >= 1).all(axis=1) & (visible > 1e-2).all(axis=1)

    def objects(self, image: int) -> tuple[Array, Array]:
        """The boxes [G, 4] (float32 corners) and labels [G] that one image trains on."""
        start, end = self.starts[image : image + 2]
        kept = start + np.flatnonzero(self.trainable[start:end])
        return self.corners(kept), self.labels[kept]

    def corners(self, objects: Array) -> Array:
        return _corners(self.xywh[objects])

    def subset(self, chosen: Array) -> Self:
        """The split of the `chosen` images, given in rising order."""
        kept = np.isin(self.images, chosen)
        return replace(
            self,
            **{name: getattr(self, name)[chosen] for name in ("files", "image_ids", "sizes")},
            **{name: getattr(self, name)[kept] for name in ("xywh", "labels", "areas", "crowd")},
            images=np.searchsorted(chosen, self.images[kept]),
        )

    def without_classes(self, unused: Array) -> Self:
        """The same objects, with those positions taken out of the list of classes."""
        classes, class_ids = (
            np.array(np.delete(one, unused).tolist()) for one in (self.classes, self.class_ids)
        )
        return replace(
            self,
            classes=classes,
            class_ids=class_ids,
            labels=self.labels - np.searchsorted(unused, self.labels),
        )

    def with_classes(self, classes: Sequence[str], class_ids: Sequence[str]) -> Self:
        """The same objects, labelled by position in another list. It must name every class in use."""
        position = {name: index for index, name in enumerate(classes)}
        moved = np.array([position.get(name, -1) for name in self.classes], dtype=np.int64)
        return replace(
            self,
            classes=np.array(classes),
            class_ids=np.array(class_ids),
            labels=moved[self.labels],
        )


@dataclass(frozen=True)
class Detections(_Arrays):
    """D scored boxes on a split, sorted by image and then from the best score down."""

    images: Array  # [D] index into the split
    xywh: Array  # [D, 4] float64
    scores: Array  # [D]
    labels: Array  # [D]

    @classmethod
    def collect(cls, per_image: Iterable[ImageDetections]) -> Self:
        found = list(per_image)
        boxes, scores, labels = (np.concatenate(column) for column in zip(*found, strict=True))
        corners = boxes.astype(np.float64)
        images = np.repeat(np.arange(len(found)), [len(one.scores) for one in found])
        xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        return cls.in_order(images, xywh, scores, labels)

    @classmethod
    def in_order(cls, images: Array, xywh: Array, scores: Array, labels: Array) -> Self:
        # Complex numbers sort by their real part first, and this sort is quick on runs that are in order already.
        order = np.argsort(images - 1j * scores.astype(np.float64), kind="stable")
        return cls(
            images[order], xywh.take(order, axis=0), scores[order], labels[order].astype(np.int64)
        )

    def best(self, count: int) -> Self:
        """Of each image."""
        return self.subset(
            np.arange(len(self.images)) - np.searchsorted(self.images, self.images) < count
        )

    def subset(self, kept: Array) -> Self:
        return type(self)(self.images[kept], self.xywh[kept], self.scores[kept], self.labels[kept])

    def of_image(self, image: int) -> ImageDetections:
        own = slice(*np.searchsorted(self.images, [image, image + 1]))
        return ImageDetections(_corners(self.xywh[own]), self.scores[own], self.labels[own])

    def as_coco(self, image_ids: Iterable[str], class_ids: Iterable[str]) -> list[dict[str, Any]]:
        """COCO result records that carry the user's own ids, given as JSON text."""
        image_of, class_of = (
            [json.loads(id_) for id_ in image_ids],
            [json.loads(id_) for id_ in class_ids],
        )
        columns = (
            self.images.tolist(),
            self.labels.tolist(),
            self.xywh.tolist(),
            self.scores.tolist(),
        )
        return [
            {
                "image_id": image_of[image],
                "category_id": class_of[label],
                "bbox": box,
                "score": score,
            }
            for image, label, box, score in zip(*columns, strict=True)
        ]


def _corners(xywh: Array) -> Array:
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).astype(np.float32)
