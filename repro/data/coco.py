"""The one reader of COCO annotation and result files."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import chain, count
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repro.collector import collector_paused
from repro.data.cache import cached, stamps
from repro.data.problems import Problem, Problems
from repro.data.records import AnnotationFile, Category, Id, Result, read_records
from repro.data.split import Array, Detections, Split
from repro.errors import InputError

_CACHED_FROM_BYTES = 16 << 20


class Annotations(NamedTuple):
    split: Split  # its files as the annotations name them; a size that they do not give is 0 by 0
    groupings: Array  # the classes that are only the parent of others, as in a Roboflow export


def read_annotations(
    path: Path, image_folder: Path | None = None, problems: Problems | None = None
) -> Split:
    """Raises for any error in the file. Lesser problems are added to `problems`."""
    problems = problems or Problems()
    annotations = parse_annotations(path, problems)
    problems.raise_errors()
    assert annotations is not None
    return in_folder(annotations.split, image_folder) if image_folder else annotations.split


def in_folder(split: Split, folder: Path) -> Split:
    return replace(
        split, files=np.array([os.path.join(folder, name) for name in split.files.tolist()])
    )


@collector_paused()
def parse_annotations(path: Path, problems: Problems) -> Annotations | None:
    """None if there are errors in the file, which are then among the `problems`."""

    def parse() -> dict[str, Array]:
        own, arrays = Problems(), {}
        try:
            if content := read_records(path, AnnotationFile, own):
                arrays = _as_arrays(content, path, own)
        except InputError as error:
            own.add("error", path, "unreadable", [error])
        return arrays | {"problems": np.array(json.dumps(own.found))}

    [stamp] = stamps([path]).tolist()
    arrays = cached(
        ["annotations", str(path.resolve())],
        str(stamp),
        parse,
        worthwhile=stamp[0] > _CACHED_FROM_BYTES,
    )
    found = [
        Problem(*one)._replace(file=str(path)) for one in json.loads(arrays["problems"].item())
    ]
    problems.found += found
    if Problems(found).errors:
        return None
    return Annotations(
        Split(**{field.name: arrays[field.name] for field in fields(Split)}), arrays["groupings"]
    )


@collector_paused()
def read_results(path: Path, truth: Split, *, proposals: bool = False) -> Detections:
    """Read a result file about `truth`'s images. Proposals have no class, whatever the file says."""
    problems = Problems()
    results = read_records(path, list[Result], problems) or []
    image_ids, class_ids = (
        json.loads(f"[{','.join(ids.tolist())}]") for ids in (truth.image_ids, truth.class_ids)
    )
    images = _positions(results, image_ids, "image", path, problems)
    if proposals:
        labels = np.zeros(len(results), dtype=np.int64)
    else:
        labels = _positions(results, class_ids, "category", path, problems)
    problems.raise_errors()
    scores = np.fromiter(map(attrgetter("score"), results), np.float64, len(results))
    return Detections.in_order(images, _boxes(results), scores, labels)


def _as_arrays(content: AnnotationFile, path: Path, problems: Problems) -> dict[str, Array]:
    # In order of id, as pycocotools takes them: that decides between tied scores.
    images = sorted(content.images, key=lambda image: _id_order(image.id))
    categories = sorted(content.categories, key=lambda category: _id_order(category.id))
    image_ids, class_ids = [image.id for image in images], [category.id for category in categories]
    objects = content.annotations
    owners = _positions(objects, image_ids, "image", path, problems)
    labels = _positions(objects, class_ids, "category", path, problems)
    xywh, areas = _boxes(objects), np.array([one.area or 0.0 for one in objects])
    sizes = np.array([(image.height or 0, image.width or 0) for image in images])

    # Converters write a missing area as 0 too, which would make every object small.
    problems.add(
        "repaired", path, "boxes with no area, given width times height", int((areas <= 0).sum())
    )
    own_ids = [one.id for one in objects if isinstance(one.id, int | str)]
    confusing = "annotation ids that are 0 or repeated; they are not used here, but pycocotools would score lower"
    problems.add("repaired", path, confusing, len(own_ids) - len(set(own_ids) - {0}))
    order = np.argsort(owners, kind="stable")
    return {
        "files": np.array([(one.file_name or "").replace("\\", "/") for one in images]),
        "image_ids": np.array(
            [str(id_) if isinstance(id_, int) else json.dumps(id_) for id_ in image_ids]
        ),
        "sizes": sizes * sizes.all(axis=1, keepdims=True),
        "classes": np.array([str(one.id if one.name is None else one.name) for one in categories]),
        "class_ids": np.array([json.dumps(id_) for id_ in class_ids]),
        "images": owners[order],
        "xywh": xywh[order],
        "labels": labels[order],
        "areas": np.where(areas > 0, areas, xywh[:, 2] * xywh[:, 3])[order],
        "crowd": np.array([bool(one.iscrowd) for one in objects], dtype=bool)[order],
        "groupings": np.setdiff1d(_parents(categories), labels),
    }


def _parents(categories: Sequence[Category]) -> Array:
    """A child may share its parent's name, and then names itself as its parent."""
    named = {str(one.supercategory) for one in categories}
    return np.flatnonzero(
        [str(one.name) in named and one.supercategory != one.name for one in categories]
    )


def _boxes(records: Sequence[Any]) -> Array:
    numbers = chain.from_iterable(map(attrgetter("bbox"), records))
    return np.fromiter(numbers, np.float64, 4 * len(records)).reshape(-1, 4)


def _id_order(id_: Id) -> tuple[int, str]:
    """Numbers sort by value whether or not they are quoted."""
    return len(str(id_)), str(id_)


def _positions(
    records: Sequence[Any], ids: Sequence[Id], kind: str, path: Path, problems: Problems
) -> Array:
    """Where each record's `{kind}_id` stands in `ids`. Some exporters quote numbers, so 7 and "7" are one id."""
    position = {str(id_): index for index, id_ in enumerate(ids)}
    repeated = [id_ for id_, times in Counter(map(str, ids)).items() if times > 1]
    problems.add("error", path, f"ids given to more than one {kind}", repeated)

    seen: dict[Any, int] = defaultdict(
        count().__next__
    )  # numbers the distinct ids, so the records are read once
    numbers = np.fromiter(
        map(seen.__getitem__, map(attrgetter(f"{kind}_id"), records)), np.int64, len(records)
    )
    used = {id_: position.get(str(id_), -1) for id_ in seen}
    unlisted = [id_ for id_, index in used.items() if index < 0]
    unlisted[:3] = [
        f"{id_} (first in record {np.argmax(numbers == seen[id_])})" for id_ in unlisted[:3]
    ]
    problems.add("error", path, f"{kind} ids that the annotation file does not list", unlisted)
    requoted = [id_ for id_, index in used.items() if index >= 0 and id_ != ids[index]]
    problems.add(
        "repaired", path, f"{kind} ids that are quoted in one place and not in another", requoted
    )
    return np.fromiter(used.values(), np.int64)[numbers]
