"""A split of a data set, and a detector's answers on it, as flat arrays.

Flat, because forked loader workers would otherwise each end up with a copy of every annotation.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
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
    def arrays(self) -> dict[str, Array]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def save(self, path: Path) -> None:
        with atomic(path) as partial:
            np.savez(partial, allow_pickle=False, **self.arrays())

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**arrays)


def _no_pairs() -> Array:
    return np.zeros((0, 2), dtype=np.int64)


@dataclass(frozen=True)
class Split(_Arrays):
    """I images with G objects in all, sorted by image. Inside, both are known by position only."""

    files: Array  # [I] text
    image_ids: Array  # [I] the user's ids as JSON text: they may be strings, or too large for int64
    sizes: Array  # [I, 2] height, width; 0 by 0 while it is not known
    classes: Array  # [K] names
    class_ids: Array  # [K] the user's ids as JSON text
    images: Array  # [G] index of each object's image
    xywh: Array  # [G, 4] float64, exactly as annotated, for scoring
    labels: Array  # [G] index into `classes`
    areas: Array  # [G] decides the size bucket; in COCO it is the mask's
    crowd: Array  # [G] bool: a crowd, or an object flagged `ignore` or `difficult`

    # LVIS annotates only some classes in each image. For other data these three are empty, and so
    # add nothing to a hash. `absent` and `incomplete` hold pairs of an image and a label.
    lvis_rules: Array = field(default_factory=lambda: np.zeros(0, dtype=bool))  # [1] True
    absent: Array = field(default_factory=_no_pairs)  # [A, 2] known not to be in the image
    incomplete: Array = field(default_factory=_no_pairs)  # [N, 2] some objects have no box

    def __len__(self) -> int:
        return len(self.files)

    @property
    def is_lvis(self) -> bool:
        return bool(self.lvis_rules.any())

    def stored_in(self, folder: Path, name: str) -> Path:
        """The file that holds this very split, written unless it is there."""
        content = hashlib.sha256()
        for array in self.arrays().values():
            content.update(array.tobytes())
        path = folder / f"{name}-{content.hexdigest()[:10]}.npz"
        if not path.exists():
            self.save(path)
        return path

    def size_of(self, image: int) -> tuple[int, int]:
        height, width = self.sizes[image].tolist()
        return height, width

    @cached_property
    def starts(self) -> Array:
        """[I + 1] Where each image's objects begin."""
        return np.searchsorted(self.images, np.arange(len(self) + 1))

    @cached_property
    def trainable(self) -> Array:
        """[G] False for crowds, and for boxes under a pixel or wholly outside their image."""
        corner, extent = self.xywh[:, :2], self.xywh[:, 2:]
        frame = np.where(self.sizes, self.sizes, np.inf)[self.images, ::-1]
        visible = np.minimum(corner + extent, frame) - np.maximum(corner, 0)
        return ~self.crowd & (extent >= 1).all(axis=1) & (visible > 1e-2).all(axis=1)

    def objects(self, image: int) -> tuple[Array, Array]:
        """The boxes [G, 4] (float32 corners) and labels [G] that one image trains on."""
        start, end = self.starts[image : image + 2]
        kept = start + np.flatnonzero(self.trainable[start:end])
        return self.corners(kept), self.labels[kept]

    def corners(self, objects: Array) -> Array:
        return _corners(self.xywh[objects])

    def subset(self, chosen: Array) -> Self:
        """The split of the `chosen` images, given in rising order."""
        new_image = np.full(len(self), -1)
        new_image[chosen] = np.arange(len(chosen))
        kept = new_image[self.images] >= 0
        same_label = np.arange(len(self.classes))
        return replace(
            self,
            files=self.files[chosen],
            image_ids=self.image_ids[chosen],
            sizes=self.sizes[chosen],
            images=new_image[self.images[kept]],
            xywh=self.xywh[kept],
            labels=self.labels[kept],
            areas=self.areas[kept],
            crowd=self.crowd[kept],
            absent=_renumbered(self.absent, new_image, same_label),
            incomplete=_renumbered(self.incomplete, new_image, same_label),
        )

    def without_classes(self, unused: Array) -> Self:
        """The same objects, with those positions taken out of the list of classes."""
        kept = np.delete(np.arange(len(self.classes)), unused)
        new_label = np.full(len(self.classes), -1)
        new_label[kept] = np.arange(len(kept))
        classes = self.classes[kept].tolist()
        return self._relabelled(new_label, classes, self.class_ids[kept].tolist())

    def with_classes(self, classes: Sequence[str], class_ids: Sequence[str]) -> Self:
        """The same objects, labelled by position in another list, which names all in use."""
        position = {name: index for index, name in enumerate(classes)}
        new_label = np.array([position.get(name, -1) for name in self.classes], dtype=np.int64)
        return self._relabelled(new_label, classes, class_ids)

    def _relabelled(self, new_label: Array, classes: Sequence[str], ids: Sequence[str]) -> Self:
        same_image = np.arange(len(self))
        return replace(
            self,
            classes=np.array(classes),
            class_ids=np.array(ids),
            labels=new_label[self.labels],
            absent=_renumbered(self.absent, same_image, new_label),
            incomplete=_renumbered(self.incomplete, same_image, new_label),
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
        images = np.repeat(np.arange(len(found)), [len(image.scores) for image in found])
        xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        return cls.in_order(images, xywh, scores, labels)

    @classmethod
    def in_order(cls, images: Array, xywh: Array, scores: Array, labels: Array) -> Self:
        """Boxes of equal score keep their order."""
        order = np.argsort(images, kind="stable")
        # Most detectors list an image's boxes best first, which saves the slower sort.
        rising = (np.diff(scores[order]) > 0) & (np.diff(images[order]) == 0)
        if rising.any():
            order = np.lexsort((-scores, images))
        return cls(
            images[order], xywh.take(order, axis=0), scores[order], labels[order].astype(np.int64)
        )

    def best(self, count: int) -> Self:
        """Of each image."""
        rank = np.arange(len(self.images)) - np.searchsorted(self.images, self.images)
        return self.subset(rank < count)

    def subset(self, kept: Array) -> Self:
        return type(self)(self.images[kept], self.xywh[kept], self.scores[kept], self.labels[kept])

    def of_image(self, image: int) -> ImageDetections:
        rows = slice(*np.searchsorted(self.images, [image, image + 1]))
        return ImageDetections(_corners(self.xywh[rows]), self.scores[rows], self.labels[rows])

    def as_coco(self, image_ids: Iterable[str], class_ids: Iterable[str]) -> list[dict[str, Any]]:
        """COCO result records that carry the user's own ids, given as JSON text."""
        id_of_image = [json.loads(id_) for id_ in image_ids]
        id_of_class = [json.loads(id_) for id_ in class_ids]
        columns = self.images, self.labels, self.xywh, self.scores
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [
            {
                "image_id": id_of_image[image],
                "category_id": id_of_class[label],
                "bbox": box,
                "score": score,
            }
            for image, label, box, score in rows
        ]


def _corners(xywh: Array) -> Array:
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).astype(np.float32)


def _renumbered(pairs: Array, new_image: Array, new_label: Array) -> Array:
    """Pairs [N, 2] of an image and a label, less those of which either becomes -1."""
    pairs = np.column_stack([new_image[pairs[:, 0]], new_label[pairs[:, 1]]])
    return pairs[(pairs >= 0).all(axis=1)]
