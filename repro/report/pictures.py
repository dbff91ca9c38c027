"""Boxes drawn on an image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from repro.data.split import Array, Detections, ImageDetections, Split
from repro.files import atomic

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999999", "#F0E442")
_MOST_DRAWN = 100
_SHOWN_PIXELS = 560  # along the longer edge
_GAP_PIXELS = 4
_LONGEST_CAPTION = 40
_MARK = b"Boxes drawn by fpn-repro"  # a JPEG comment


def save_picture(
    path: Path, pixels: Array, found: ImageDetections, classes: Sequence[str], least_score: float
) -> None:
    picture = Image.fromarray(pixels)
    _draw(
        picture, _chosen(found, np.flatnonzero(found.scores >= least_score)[:_MOST_DRAWN]), classes
    )
    _save(picture, path)


def is_our_picture(path: Path) -> bool:
    """Whether this module wrote it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(100)


def against_truth(
    pixels: Array | None, truth: Split, image: int, found: Detections, proposals: bool
) -> Image.Image:
    """The objects in white, under the best boxes: as many as there are objects, and two more."""
    best = _chosen(found.of_image(image), slice(len(truth.objects(image)[0]) + 2))
    return _over_objects(pixels, truth, image, best, proposals)


def side_by_side(
    path: Path,
    pixels: Array | None,
    truth: Split,
    image: int,
    answers: Sequence[Detections],
    proposals: bool,
) -> None:
    """One copy of the image for each of the `answers`, with all of its boxes."""
    copies = [
        _over_objects(pixels, truth, image, found.of_image(image), proposals) for found in answers
    ]
    width, height = copies[0].size
    step = width + _GAP_PIXELS
    picture = Image.new("RGB", (step * len(copies) - _GAP_PIXELS, height), "white")
    for position, copy in enumerate(copies):
        picture.paste(copy, (position * step, 0))
    _save(picture, path)


def _over_objects(
    pixels: Array | None, truth: Split, image: int, found: ImageDetections, proposals: bool
) -> Image.Image:
    """Without `pixels`, on grey."""
    objects = truth.objects(image)[0]
    if pixels is not None:
        height, width = pixels.shape[:2]
    elif truth.sizes[image].all():
        height, width = truth.size_of(image)
    else:  # the annotations give no size, so take one that holds every object
        width, height = (truth.xywh[:, :2] + truth.xywh[:, 2:]).max(axis=0, initial=1)
    scale = _SHOWN_PIXELS / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if pixels is None:
        picture = Image.new("RGB", size, "dimgrey")
    else:
        picture = Image.fromarray(pixels).resize(size)

    pen = ImageDraw.Draw(picture)
    for corners in objects * scale:
        pen.rectangle(_drawable(corners, picture), outline="white", width=1)
    classes = [] if proposals else truth.classes.tolist()
    _draw(picture, found._replace(boxes=found.boxes * scale), classes)
    return picture


def _draw(picture: Image.Image, found: ImageDetections, classes: Sequence[str]) -> None:
    """With no `classes`, the boxes are proposals and get no caption."""
    pen = ImageDraw.Draw(picture)
    unit = max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(size=6 + 4 * unit)
    best_last = _chosen(found, slice(None, None, -1))  # so that it lies on top
    for corners, score, label in zip(*best_last, strict=True):
        box = _drawable(corners, picture)
        colour = COLOURS[1 + label % (len(COLOURS) - 1)]
        pen.rectangle(box, outline=colour, width=unit + 1)
        if classes:
            caption = f"{classes[label][:_LONGEST_CAPTION]} {score:.2f}"
            pen.rectangle(pen.textbbox((box[0], box[1]), caption, font), fill=colour)
            pen.text((box[0], box[1]), caption, "black", font)


def _drawable(corners: Array, picture: Image.Image) -> list[float]:
    """Pillow wants the top left corner first, and walks a whole edge however far it reaches."""
    reach = max(picture.size)
    return np.sort(corners.reshape(2, 2), axis=0).clip(-reach, 2 * reach).flatten().tolist()


def _chosen(found: ImageDetections, rows: Array | slice) -> ImageDetections:
    return ImageDetections(found.boxes[rows], found.scores[rows], found.labels[rows])


def _save(picture: Image.Image, path: Path) -> None:
    with atomic(path) as partial:
        picture.save(partial, quality=90, comment=_MARK)
