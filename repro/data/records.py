"""The records of COCO files, with only the fields that are used. Everything else in them is skipped unread."""

from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from repro.data.problems import Problems
from repro.files import MAX_JSON_BYTES, read_json, read_limited

Text = Annotated[str, Meta(max_length=1024)]
Id = int | Text
Number = Annotated[float, Meta(ge=-1e15, le=1e15)]  # which also rules out NaN
Pixels = Annotated[int, Meta(ge=0, lt=1 << 31)]


class Image(Struct, gc=False):
    id: Id
    file_name: Text | None = None
    width: Pixels | None = None
    height: Pixels | None = None


class Annotation(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[Number, Number, Number, Number]
    area: Number | None = None
    iscrowd: bool | float | None = None
    id: Any = None  # only ever reported on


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


def read_records[Content](path: Path, schema: type[Content], problems: Problems) -> Content | None:
    """None if the file does not fit `schema`; every record at fault is then among the `problems`."""
    try:
        return msgspec.json.decode(read_limited(path, MAX_JSON_BYTES), type=schema, strict=False)
    except msgspec.DecodeError, RecursionError, UnicodeDecodeError:
        content = read_json(
            path
        )  # five times slower, but it takes every encoding and gives a fault's line
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        kind = "annotation" if schema is AnnotationFile else "result"
        problems.add(
            "error", path, f"not a COCO {kind} file", _bad_records(content, schema) or [error]
        )
        return None


def _bad_records(content: Any, schema: Any) -> list[str]:
    lists = {"results": (content, get_args(schema)[0])} if get_args(schema) else {}
    if schema is AnnotationFile and isinstance(content, dict):
        kinds = {"images": Image, "annotations": Annotation, "categories": Category}
        lists = {name: (content.get(name), kind) for name, kind in kinds.items()}
    faults = []
    for name, (records, kind) in lists.items():
        for position, record in enumerate(records if isinstance(records, list) else []):
            try:
                msgspec.convert(record, kind, strict=False)
            except msgspec.ValidationError as error:
                cause = str(error).replace(
                    "Expected `float` >= -1000000000000000.0", "Expected a finite number"
                )
                faults.append(f"{name}[{position}]: {cause.replace('`$.', '`')}")
    return faults
