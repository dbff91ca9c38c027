"""The one reader of COCO annotation and result files."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypeVar

import numpy as np
from pydantic import FailFast, Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from repro.catalog import explain
from repro.data.split import Array, Detections, Split
from repro.errors import InputError, listing
from repro.files import read_json

Text = Annotated[str, Field(max_length=1024)]
Id = int | Text
Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
Pixels = Annotated[int, Field(gt=0, lt=1 << 31)]
Parsed = TypeVar("Parsed")


class _Image(TypedDict):
    id: Id
    file_name: NotRequired[Text]
    width: Pixels
    height: Pixels


class _Annotation(TypedDict):
    """Its own id is never read, so one that is 0, repeated or missing does no harm."""

    image_id: Id
    category_id: Id
    bbox: Box
    area: NotRequired[FiniteFloat | None]
    iscrowd: NotRequired[bool | None]


class _Category(TypedDict):
    id: Id
    name: NotRequired[Id]  # converters often name a class by its number


class _AnnotationFile(TypedDict):
    images: Annotated[list[_Image], FailFast(), Field(min_length=1)]
    annotations: Annotated[list[_Annotation], FailFast()]
    categories: Annotated[list[_Category], FailFast(), Field(min_length=1)]


class _Result(TypedDict):
    image_id: Id
    category_id: NotRequired[Id | None]
    bbox: Box
    score: FiniteFloat


def read_annotations(path: Path, image_folder: Path = Path()) -> Split:
    content = _validated(path, TypeAdapter(_AnnotationFile), "annotation")
    # In order of id, as pycocotools takes them: that decides between tied scores.
    images = sorted(content["images"], key=lambda image: _id_order(image["id"]))
    categories = sorted(content["categories"], key=lambda category: _id_order(category["id"]))
    image_ids, class_ids = [image["id"] for image in images], [category["id"] for category in categories]
    objects = content["annotations"]
    owners = _positions((one["image_id"] for one in objects), image_ids, path, "image")
    labels = _positions((one["category_id"] for one in objects), class_ids, path, "category")
    xywh = np.array([one["bbox"] for one in objects], dtype=np.float64).reshape(-1, 4)
    areas = np.array([one.get("area") for one in objects], dtype=np.float64)
    order = np.argsort(owners, kind="stable")
    return Split(
        files=np.array([str(image_folder / one.get("file_name", "").replace("\\", "/")) for one in images]),
        image_ids=np.array([json.dumps(id_) for id_ in image_ids]),
        sizes=np.array([(image["height"], image["width"]) for image in images]),
        classes=np.array([str(category.get("name", category["id"])) for category in categories]),
        class_ids=np.array([json.dumps(id_) for id_ in class_ids]),
        images=owners[order],
        xywh=xywh[order],
        labels=labels[order],
        # Converters write a missing area as 0 too, which would make every object small.
        areas=np.where(areas > 0, areas, xywh[:, 2] * xywh[:, 3])[order],
        crowd=np.array([bool(one.get("iscrowd")) for one in objects], dtype=bool)[order],
    )


def read_results(path: Path, truth: Split, *, proposals: bool = False) -> Detections:
    """Read a result file about `truth`'s images. Proposals have no class, whatever the file says."""
    results = _validated(path, TypeAdapter(Annotated[list[_Result], FailFast()]), "result")
    image_ids, class_ids = ([json.loads(id_) for id_ in ids] for ids in (truth.image_ids, truth.class_ids))
    images = _positions((one["image_id"] for one in results), image_ids, path, "image")
    if proposals:
        labels = np.zeros(len(results), dtype=np.int64)
    else:
        labels = _positions((one.get("category_id") for one in results), class_ids, path, "category")
    xywh = np.array([one["bbox"] for one in results], dtype=np.float64).reshape(-1, 4)
    return Detections.in_order(images, xywh, np.array([one["score"] for one in results]), labels)


def _validated(path: Path, schema: TypeAdapter[Parsed], kind: str) -> Parsed:
    try:
        return schema.validate_python(read_json(path))
    except ValidationError as error:
        raise InputError(f"{path} is not a COCO {kind} file: {explain(error)}.") from error


def _id_order(id_: Id) -> tuple[int, str]:
    """Numbers sort by value whether or not they are quoted."""
    return len(str(id_)), str(id_)


def _positions(references: Iterable[Any], ids: Sequence[Id], path: Path, kind: str) -> Array:
    """Where each reference stands in `ids`. Some exporters quote numbers, so 7 and "7" are one id."""
    position = {str(id_): index for index, id_ in enumerate(ids)}
    if len(position) < len(ids):
        repeated = [id_ for id_, count in Counter(map(str, ids)).items() if count > 1]
        raise InputError(f"{path} gives the same id to more than one {kind}: {listing(repeated)}.")
    names = list(map(str, references))
    if missing := sorted(set(names) - position.keys()):
        raise InputError(f"{path} uses {kind} ids that the annotation file does not list: {listing(missing)}.")
    return np.array([position[name] for name in names], dtype=np.int64)
