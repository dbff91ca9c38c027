"""Pascal VOC: an XML file for each image.

hotcoco's converter is not used, because it knows nothing of the lists in ImageSets/.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from repro.data.content import MAX_TEXT_BYTES, parse_number, read_entries
from repro.data.images import IMAGE_SUFFIXES
from repro.data.place import (
    Place,
    base_name,
    files_under,
    listed_classes,
    plain_name,
    without_suffix,
)
from repro.data.problems import Problems
from repro.data.records import Annotation, AnnotationFile, Category, Image, is_set
from repro.errors import InputError
from repro.files import read_limited

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool


class _Sheet(NamedTuple):
    """What one XML file says."""

    file_name: str
    width: int
    height: int
    objects: list[_Object]


def read_voc(place: Place, problems: Problems) -> AnnotationFile | None:
    """An image's id is the name of its XML file. Classes are numbered from 1."""
    folder = place.annotations
    # Every file is read, so that the splits of one folder agree on classes and corners.
    sheets, faults = {}, []
    for name in files_under(folder, {".xml"}):
        try:
            sheets[without_suffix(name)] = _read_sheet(folder / name)
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            faults.append(f"{name}: {error}")
    problems.add("error", folder, "not Pascal VOC files", faults)
    if faults:
        return None

    used = {object_.name for sheet in sheets.values() for object_ in sheet.objects}
    classes = listed_classes(place) or []
    if not used <= set(classes):
        classes = sorted(used)
    classes = [name for name in classes if name in used or name.strip("_").lower() != "background"]
    class_ids = {name: id_ for id_, name in enumerate(classes, start=1)}
    chosen = _members(place, list(sheets), problems)
    if not chosen or not classes:
        raise InputError(f"{folder} holds no annotated image.")
    start_shift, end_shift = _corner_shifts(list(sheets.values()), folder, problems)

    # Renaming files leaves the name inside the XML stale, so the XML file's own name comes first.
    on_disk = files_under(place.images, IMAGE_SUFFIXES)
    by_stem = {plain_name(without_suffix(name)): name for name in on_disk}
    images, annotations = [], []
    for id_ in chosen:
        sheet = sheets[id_]
        file_name = by_stem.get(plain_name(id_)) or sheet.file_name or f"{id_}.jpg"
        images.append(Image(id_, file_name, sheet.width, sheet.height))
        for name, (left, top, right, bottom), difficult in sheet.objects:
            x, y = left - start_shift, top - start_shift
            width, height = right - end_shift - x, bottom - end_shift - y
            box = x, y, width, height
            area = width * height
            annotations.append(Annotation(id_, class_ids[name], box, area, difficult=difficult))
    categories = [Category(id_, name) for name, id_ in class_ids.items()]
    return AnnotationFile(images, annotations, categories)


def _read_sheet(file: Path) -> _Sheet:
    root = ElementTree.fromstring(read_limited(file, MAX_TEXT_BYTES).lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
    objects = [
        _Object(
            _required(element, "name"),
            [parse_number(_required(element, f"bndbox/{corner}")) for corner in _CORNERS],
            is_set(_text(element, "difficult")),
        )
        for element in root.findall("object")
    ]
    width = round(parse_number(_text(root, "size/width") or "0"))
    height = round(parse_number(_text(root, "size/height") or "0"))
    return _Sheet(_text(root, "filename"), max(width, 0), max(height, 0), objects)


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _required(element: ElementTree.Element, path: str) -> str:
    if not (text := _text(element, path)):
        raise ValueError(f"an object has no {path}")
    return text


def _members(place: Place, ids: list[str], problems: Problems) -> list[str]:
    """The ids that the split's lists name, by stem or by an image's path."""
    if not place.members:
        return ids
    by_name = {plain_name(id_): id_ for id_ in ids}
    chosen, missing = set(), []
    for entry in (entry for file in place.members for entry in read_entries(file)):
        if id_ := by_name.get(plain_name(entry)) or by_name.get(without_suffix(base_name(entry))):
            chosen.add(id_)
        else:
            missing.append(entry)
    problems.add("error", place.annotations, "listed images with no XML file", missing)
    return sorted(chosen)


def _corner_shifts(sheets: Sequence[_Sheet], folder: Path, problems: Problems) -> tuple[int, int]:
    """What to take from the first and the second corner to get COCO's coordinates.

    VOC counts pixels from 1 and includes the last. Not every tool does, and the boxes that touch
    the border show it.
    """
    corners = np.array([object_.corners for sheet in sheets for object_ in sheet.objects])
    frames = np.array([(sheet.width, sheet.height) for sheet in sheets for _ in sheet.objects])
    if not len(corners):
        return 1, 0
    lowest = corners[:, :2].min()
    mostly_fractional = (corners % 1 != 0).mean() > 0.5
    if lowest < 1 or (mostly_fractional and lowest != 1):
        what = "boxes that count pixels from 0, where VOC counts from 1, read as they are"
        problems.add("repaired", folder, what, len(corners))
        return 0, 0
    if (corners[:, 2:] == frames + 1).sum() > (corners[:, 2:] == frames).sum():
        what = "boxes that end one past their last pixel, where VOC includes it"
        problems.add("repaired", folder, what, len(corners))
        return 1, 1
    return 1, 0
