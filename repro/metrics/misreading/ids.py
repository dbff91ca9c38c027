"""The other things that the ids in a result file can mean."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from repro.data.records import positions_in
from repro.data.results import References, match_files, user_ids
from repro.data.split import Array, Split


class IdReading(NamedTuple):
    meaning: str  # what the ids are, if this reading is the right one
    positions: Array  # what each id then means in the truth


def image_readings(images: References, truth: Split) -> Iterator[IdReading]:
    if images.by_name:
        return
    by_stem = match_files(images.keys, truth.files.tolist())
    readings = [
        *_shifted(images, truth.image_ids),
        IdReading("are the numbers in the images' file names", by_stem),
        *_counted(images, np.arange(len(truth)), "the images in order of id"),
        *_counted(images, np.argsort(truth.files), "the images in order of name"),
    ]
    yield from _plausible(readings, images)


def class_readings(classes: References, truth: Split) -> Iterator[IdReading]:
    if classes.by_name:
        return
    readings = [
        *_shifted(classes, truth.class_ids),
        *_counted(classes, np.arange(len(truth.classes)), "the classes in order of id"),
        *_counted(classes, np.argsort(truth.classes), "the classes in order of name"),
    ]
    yield from _plausible(readings, classes)


def _shifted(references: References, ids: Array) -> Iterator[IdReading]:
    numbers = [_as_number(key) for key in references.keys]
    if None not in numbers:
        listed = user_ids(ids)
        for shift, meaning in ((1, "are 1 too low"), (-1, "are 1 too high")):
            shifted = [number + shift for number in numbers if number is not None]
            yield IdReading(f"{meaning} (a shift of {shift:+} fits)", positions_in(listed, shifted))


def _counted(references: References, order: Array, what: str) -> Iterator[IdReading]:
    for first in (0, 1):
        ranks = positions_in(range(first, first + len(order)), references.keys)
        yield IdReading(f"count {what} from {first}", np.where(ranks >= 0, order[ranks], -1))


def _plausible(readings: list[IdReading], given: References) -> Iterator[IdReading]:
    """Those that are new, and that explain as many of the ids as the plain reading does."""
    seen = {given.positions.tobytes()}
    explained = max(1, int((given.positions >= 0).sum()))
    for reading in readings:
        explains_enough = (reading.positions >= 0).sum() >= explained
        if explains_enough and reading.positions.tobytes() not in seen:
            seen.add(reading.positions.tobytes())
            yield reading


def _as_number(key: object) -> int | None:
    return int(str(key)) if str(key).removeprefix("-").isdecimal() else None
