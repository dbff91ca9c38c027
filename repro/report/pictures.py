"""Boxes drawn on an image."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from repro.data.split import Array, Found
from repro.files import atomic

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999999", "#F0E442")
_MOST_DRAWN = 100


def save_picture(path: Path, pixels: Array, found: Found, classes: Sequence[str], least_score: float) -> None:
    picture = Image.fromarray(pixels)
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(size=6 + 4 * unit)
    best = list(zip(*(column[:_MOST_DRAWN].tolist() for column in found), strict=True))
    for box, score, label in reversed(best):  # the best last, so on top
        if score >= least_score:
            colour, caption = COLOURS[label % len(COLOURS)], f"{classes[label]} {score:.2f}"
            pen.rectangle(box, outline=colour, width=unit)
            pen.rectangle(pen.textbbox(box[:2], caption, font), fill=colour)
            pen.text(box[:2], caption, "white" if colour == COLOURS[0] else "black", font)
    with atomic(path) as partial:
        picture.save(partial, quality=90)
