"""The records of COCO files, with only the fields that are used. The rest is skipped unread.

A file of the usual form is decoded straight into records. Any other is parsed as plain JSON and
mended first, which takes five times as long.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import chain, count
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from repro.data.content import parse_json, read_unpacked
from repro.data.problems import Problems
from repro.data.shapes import box_of_segmentation
from repro.data.split import Array

Text = Annotated[str, Meta(max_length=1024)]
Id = int | Text
Number = Annotated[float, Meta(ge=-1e15, le=1e15)]  # which also rules out NaN
Pixels = Annotated[int, Meta(ge=0, lt=1 << 31)]

_NOT_THE_USUAL_FORM = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
_RESULT_LISTS = ("annotations", "results", "detections", "predictions")


class Image(Struct, gc=False):
    id: Id
    file_name: Text | None = None
    width: Pixels | None = None
    height: Pixels | None = None
    # LVIS has these, and no file name.
    coco_url: Any = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None


class Annotation(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[Number, Number, Number, Number]
    area: Number | None = None
    iscrowd: bool | float | None = None
    id: Any = None  # only ever reported on
    ignore: Any = None
    difficult: Any = None
    attributes: Any = None  # where CVAT keeps flags and the rotation


class Category(Struct, gc=False):
    id: Id
    name: Id | None = None  # converters often name a class by its number
    supercategory: Any = None


class AnnotationFile(Struct):
    images: Annotated[list[Image], Meta(min_length=1)]
    annotations: list[Annotation]
    categories: Annotated[list[Category], Meta(min_length=1)]


class Result(Struct, gc=False):
    image_id: Id
    bbox: tuple[Number, Number, Number, Number]
    score: Number
    category_id: Id | None = None
    # `predict` adds both names, since it does not know the ids of an annotation file.
    file_name: Text | None = None
    category: Id | None = None


def read_annotation_records(path: Path, problems: Problems) -> AnnotationFile | None:
    """None if it is no annotation file. Every record at fault is then among the `problems`."""
    text = read_unpacked(path)
    try:
        return msgspec.json.decode(text, type=AnnotationFile, strict=False)
    except _NOT_THE_USUAL_FORM:
        content = parse_json(text, path)

    lists = content if isinstance(content, dict) else {}
    objects = _as_list(lists.get("annotations"))
    _take_boxes_from_shapes(objects, path, problems)
    empty = {position for position, record in enumerate(objects) if _lacks_box(record)}
    if len(empty) == len(objects):  # such as captions, which are refused below
        empty.clear()
    if empty:
        names = [f"annotations[{position}]" for position in sorted(empty)]
        problems.add("dropped", path, "empty shapes, with neither box nor outline", names)
        lists["annotations"] = [record for record in objects if not _lacks_box(record)]
    try:
        return msgspec.convert(content, AnnotationFile, strict=False)
    except msgspec.ValidationError as error:
        faults = [
            *_faults("images", lists.get("images"), Image),
            *_faults("annotations", objects, Annotation, skipped=empty),
            *_faults("categories", lists.get("categories"), Category),
        ]
        problems.add("error", path, "not a COCO annotation file", faults or [error])
        return None


def read_result_records(path: Path, problems: Problems) -> list[Result]:
    """Empty if it is no result file. Every record at fault is then among the `problems`."""
    text = read_unpacked(path)
    try:
        return msgspec.json.decode(text, type=list[Result], strict=False)
    except _NOT_THE_USUAL_FORM:
        content = parse_json(text, path)

    if isinstance(content, dict):
        content = _unwrapped(content)
    for record in _as_list(content):
        if isinstance(record, dict):
            if "file_name" in record:
                record.setdefault("image_id", record["file_name"])
            if not isinstance(record.get("category"), int | str):  # then it is no class's name
                record["category"] = None
    _take_boxes_from_shapes(_as_list(content), path, problems)
    try:
        return msgspec.convert(content, list[Result], strict=False)
    except msgspec.ValidationError as error:
        faults = _faults("results", content, Result)
        problems.add("error", path, "not a COCO result file", faults or [error])
        return []


def boxes_of(records: Sequence[Annotation] | Sequence[Result]) -> Array:
    """[records, 4]"""
    numbers = chain.from_iterable(map(attrgetter("bbox"), records))
    return np.fromiter(numbers, np.float64, 4 * len(records)).reshape(-1, 4)


def distinct(records: Sequence[Struct], field: str) -> tuple[list[Any], Array]:
    """The different values of a field, and which of them each record has [records]."""
    numbering: dict[Any, int] = defaultdict(count().__next__)
    numbers = map(numbering.__getitem__, map(attrgetter(field), records))
    which = np.fromiter(numbers, np.int64, len(records))
    return list(numbering), which


def positions_in(listed: Iterable[object], wanted: Iterable[object]) -> Array:
    """[wanted] -1 where it is not listed. Exporters quote numbers, so 7 and "7" are one id."""
    position = {str(id_): index for index, id_ in enumerate(listed)}
    return np.array([position.get(str(id_), -1) for id_ in wanted], dtype=np.int64)


def match_classes(listed: Sequence[str], wanted: Sequence[object]) -> Array:
    """[wanted] Where each class name stands; -1 if nowhere. A name that is not listed as it is may
    differ in letter case, spaces or how its accents are stored, if only one does so."""

    def plain(name: object) -> str:
        return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())

    plain_names = [plain(name) for name in listed]
    uses = Counter(plain_names)
    unique = [name if uses[name] == 1 else None for name in plain_names]
    exact = positions_in(listed, wanted)
    alike = positions_in(unique, map(plain, wanted))
    return np.where((exact >= 0) | np.isin(alike, exact), exact, alike)


def is_set(flag: Any) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _unwrapped(wrapper: dict[str, Any]) -> Any:
    """The results inside an object. Ids mean what its own `images` and `categories` say."""
    lists = [key for key, value in wrapper.items() if isinstance(value, list)]
    keys = [key for key in lists if key.lower() in _RESULT_LISTS] or lists
    if len(keys) != 1:
        return wrapper
    records = wrapper[keys[0]]
    for table, name_field, id_field, result_field in (
        ("images", "file_name", "image_id", "file_name"),
        ("categories", "name", "category_id", "category"),
    ):
        entries = [entry for entry in _as_list(wrapper.get(table)) if isinstance(entry, dict)]
        names = {str(entry.get("id")): entry.get(name_field) for entry in entries}
        for record in records:
            if isinstance(record, dict):
                record.setdefault(result_field, names.get(str(record.get(id_field))))
    return records


def _lacks_box(record: Any) -> bool:
    """Tools write the box of an empty shape as nothing, or as the extremes of no points."""
    if not isinstance(record, dict):
        return False
    box = record.get("bbox") or []
    return isinstance(box, list) and all(
        number is None or (isinstance(number, float) and not math.isfinite(number))
        for number in box
    )


def _take_boxes_from_shapes(records: list[Any], path: Path, problems: Problems) -> None:
    taken = 0
    for record in filter(_lacks_box, records):
        if box := box_of_segmentation(record.get("segmentation")):
            record["bbox"] = box
            taken += 1
    problems.add("repaired", path, "boxes taken from polygons or masks", taken)


def _faults(name: str, records: Any, kind: type[Struct], skipped: Container[int] = ()) -> list[str]:
    faults = []
    for position, record in enumerate(_as_list(records)):
        if position in skipped:
            continue
        try:
            msgspec.convert(record, kind, strict=False)
        except msgspec.ValidationError as error:
            cause = re.sub(r"`float` [<>]= \S+", "a finite number", str(error))
            faults.append(f"{name}[{position}]: {cause.replace('`$.', '`')}")
    return faults
