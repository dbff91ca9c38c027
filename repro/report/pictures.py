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
_SHOWN_SIDE = 560
_MARK = b"Boxes drawn by fpn-repro"  # a JPEG comment


def save_picture(
    path: Path, pixels: Array, found: ImageDetections, classes: Sequence[str], least_score: float
) -> None:
    picture = Image.fromarray(pixels)
    _draw(
        picture,
        ImageDetections(*(column[found.scores >= least_score][:_MOST_DRAWN] for column in found)),
        classes,
    )
    with atomic(path) as partial:
        picture.save(partial, quality=90, comment=_MARK)


def is_our_picture(path: Path) -> bool:
    """Whether `save_picture` wrote it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(100)


def against_truth(
    pixels: Array | None, truth: Split, image: int, found: Detections, proposals: bool
) -> Image.Image:
    """The objects in white, under the best boxes: as many as there are objects, and two more."""
    objects, own = truth.objects(image)[0], found.of_image(image)
    height, width = (
        truth.size_of(image) if truth.sizes[image].all() else truth.xywh.max(axis=0)[[1, 0]] * 2
    )
    scale = _SHOWN_SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = (
        Image.new("RGB", size, "dimgrey")
        if pixels is None
        else Image.fromarray(pixels).resize(size)
    )
    for box in (objects * scale).tolist():
        ImageDraw.Draw(picture).rectangle(box, outline="white", width=1)
    best = ImageDetections(own.boxes * scale, own.scores, own.labels)
    _draw(
        picture,
        ImageDetections(*(column[: len(objects) + 2] for column in best)),
        [] if proposals else truth.classes.tolist(),
    )
    return picture


def side_by_side(
    path: Path,
    pixels: Array | None,
    truth: Split,
    image: int,
    answers: Sequence[Detections],
    proposals: bool,
) -> None:
    halves = [
        np.asarray(against_truth(pixels, truth, image, found, proposals)) for found in answers
    ]
    with atomic(path) as partial:
        Image.fromarray(
            np.hstack([np.pad(half, ((0, 0), (2, 2), (0, 0))) for half in halves])
        ).save(partial, quality=90)


def _draw(picture: Image.Image, found: ImageDetections, classes: Sequence[str]) -> None:
    """With no `classes`, the boxes are proposals and get no caption."""
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(size=6 + 4 * unit)
    for corners, score, label in reversed(
        list(zip(*found, strict=True))
    ):  # the best last, so on top
        box, colour = (
            np.sort(corners.reshape(2, 2), axis=0).flatten().tolist(),
            COLOURS[1 + label % (len(COLOURS) - 1)],
        )
        pen.rectangle(box, outline=colour, width=unit + 1)
        if classes:
            caption = f"{classes[label][:40]} {score:.2f}"
            pen.rectangle(pen.textbbox(box[:2], caption, font), fill=colour)
            pen.text(box[:2], caption, "black", font)
