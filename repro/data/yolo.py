"""YOLO: a text file for each image, with a class and a box in fractions of the image on each line.

hotcoco's converter is not used, because it needs data.yaml among the labels and goes by the label
files, so it would miss the images that have no objects.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from repro.data.content import parse_number, read_entries, read_lines
from repro.data.images import IMAGE_SUFFIXES
from repro.data.inspection import inspect_images
from repro.data.place import Place, child, files_under, listed_classes, plain_name, without_suffix
from repro.data.problems import Problems
from repro.data.records import Annotation, AnnotationFile, Category, Image
from repro.data.shapes import Box, box_of_points
from repro.errors import InputError
from repro.settings.yaml_files import read_yaml

_MAX_CLASSES = 100_000
_NOT_LABELS = ("classes", "labels", "readme", "train", "val", "valid", "test")


def read_yolo(place: Place, problems: Problems) -> AnnotationFile | None:
    """An image's id is its name without the suffix. Classes keep their numbers, from 0."""
    description = read_description(place.description) if place.description else {}
    classes = _class_names(description, place)
    names = _image_names(place)
    if not names:
        raise InputError(f"YOLO labels need their images, and {place.images} holds none.")
    facts = inspect_images(np.array([str(place.images / name) for name in names]))
    faults = [f"{name}: {fault}" for name, fault in zip(names, facts.fault, strict=True) if fault]
    problems.add("error", place.annotations, "images that cannot be used", faults)

    images, annotations, bad_lines = [], [], []
    label_files = _label_files(place, names, problems)
    for name, file, (height, width) in zip(names, label_files, facts.upright.tolist(), strict=True):
        id_ = without_suffix(name)
        images.append(Image(id_, name, width, height))
        for number, line in enumerate(read_lines(file) if file else [], start=1):
            if not line or line.startswith("#"):
                continue
            try:
                label, fractions = _parse_line(line, has_keypoints="kpt_shape" in description)
                if classes and label not in classes:
                    raise ValueError(f"class {label} is not among the {len(classes)} named ones")
            except ValueError as error:
                bad_lines.append(f"{file}, line {number}: {error}")
                continue
            box = _in_pixels(fractions, width, height)
            annotations.append(Annotation(id_, label, box, area=box[2] * box[3]))
    problems.add("error", place.annotations, "not YOLO labels", bad_lines)
    if faults or bad_lines:
        return None

    if not classes:
        last = max((int(annotation.category_id) for annotation in annotations), default=0)
        classes = {label: str(label) for label in range(last + 1)}
    categories = [Category(label, name) for label, name in classes.items()]
    return AnnotationFile(images, annotations, categories)


def read_description(file: Path) -> dict[str, Any]:
    """The content of a data.yaml."""
    content = read_yaml(file)
    if not isinstance(content, dict):
        return {}
    return {str(key).lower(): value for key, value in content.items()}


def resolve(entry: str, start: Path, root: Path) -> Path:
    """Where a path in a data.yaml or a list leads from `start`. If it was written on another
    machine and leads nowhere, it is the longest end of it that exists under `root`."""
    entry = entry.replace("\\", "/")
    as_written = Path(os.path.normpath(start / entry))
    if as_written.exists():
        return as_written
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    ends = (root.joinpath(*parts[first:]) for first in range(len(parts)))
    return next((path for path in ends if path.exists()), as_written)


def counterpart(path: Path, old: str, new: str) -> Path:
    """The path with its last folder called `old` swapped for `new`: images and labels mirror each
    other. Without such a folder they lie side by side."""
    for folder in (path, *path.parents):
        if folder.name.lower() == old and (mirror := child(folder.parent, new)):
            return mirror / path.relative_to(folder)
    return path


def _class_names(description: dict[str, Any], place: Place) -> dict[int, str]:
    names = description.get("names") or listed_classes(place) or []
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(label).isdecimal() for label in names):
        raise InputError(f"`names` in {place.description} must be a list, or map numbers to names.")
    if any(isinstance(name, bool | list | dict | None) for name in names.values()):
        raise InputError(f"Quote the `names` in {place.description}: YAML reads some as no text.")
    return {int(label): str(name) for label, name in names.items()}


def _image_names(place: Place) -> list[str]:
    """Their paths from `place.images`."""
    if not place.members:
        return files_under(place.images, IMAGE_SUFFIXES)
    files = []
    for member in place.members:
        if member.is_dir():
            files += [member / name for name in files_under(member, IMAGE_SUFFIXES)]
        else:
            files += [resolve(entry, member.parent, place.images) for entry in read_entries(member)]
    return sorted({Path(os.path.relpath(file, place.images)).as_posix() for file in files})


def _label_files(place: Place, names: list[str], problems: Problems) -> list[Path | None]:
    """For each image. One with no label file has no objects."""
    if place.members:
        image_folders = {name: (place.images / name).parent for name in names}
        mirrors = {
            folder: counterpart(folder, "images", "labels") for folder in {*image_folders.values()}
        }
        wanted = [(mirrors[image_folders[name]], name.rpartition("/")[2]) for name in names]
    else:
        wanted = [(place.annotations, name) for name in names]
    on_disk = {
        (folder, plain_name(without_suffix(name))): folder / name
        for folder in {folder for folder, _ in wanted}
        for name in files_under(folder, {".txt"})
    }
    files = [on_disk.get((folder, plain_name(without_suffix(name)))) for folder, name in wanted]
    if not any(files):
        raise InputError(f"No image in {place.images} has a label file in {place.annotations}.")
    if not place.members:
        unused = sorted(set(on_disk.values()).difference(files))
        orphans = [file for file in unused if file.stem.lower().split(".")[0] not in _NOT_LABELS]
        problems.add("dropped", place.annotations, "label files with no image", orphans)
    return files


def _parse_line(line: str, *, has_keypoints: bool) -> tuple[int, Box]:
    """A class, then a centre and a size or the points of a polygon. Raises ValueError."""
    words = re.split(r"[,;]?\s+", line) if len(line.split()) > 1 else re.split("[,;]", line)
    label, *numbers = map(parse_number, words)
    if not label.is_integer() or not 0 <= label < _MAX_CLASSES:
        raise ValueError(f"{words[0]} is not the number of a class")
    if has_keypoints:
        numbers = numbers[:4]
    if len(numbers) == 4:
        centre_x, centre_y, width, height = numbers
        box = centre_x - width / 2, centre_y - height / 2, width, height
    elif len(numbers) >= 6 and len(numbers) % 2 == 0:
        box = box_of_points(numbers)
    else:
        raise ValueError(f"{len(numbers)} numbers follow the class, where a box has 4")
    if max(numbers) > 2:
        raise ValueError(f"{max(numbers):g} is not a fraction of the image")
    return int(label), box


def _in_pixels(fractions: Box, image_width: int, image_height: int) -> Box:
    """To a hundredth of a pixel, which undoes the rounding of the fractions to six digits."""
    x, y, width, height = fractions
    return (
        round(x * image_width, 2) + 0.0,  # adding 0 turns -0.0 into 0.0
        round(y * image_height, 2) + 0.0,
        round(width * image_width, 2),
        round(height * image_height, 2),
    )
