"""Annotation records to a split's arrays, whichever format they were read from."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repro.data.content import parse_number
from repro.data.problems import Problems
from repro.data.records import (
    Annotation,
    AnnotationFile,
    Category,
    Id,
    Image,
    boxes_of,
    distinct,
    is_set,
    positions_in,
)
from repro.data.shapes import box_of_turned
from repro.data.split import Array, Split


class Annotations(NamedTuple):
    split: Split  # its files as the annotations name them
    groupings: Array  # the classes that are only the parent of others, as in a Roboflow export


def as_arrays(content: AnnotationFile, path: Path, problems: Problems) -> Annotations:
    # In order of id, as pycocotools takes them: that decides between tied scores.
    images = sorted(content.images, key=lambda image: _id_order(image.id))
    categories = sorted(content.categories, key=lambda category: _id_order(category.id))
    image_ids = [image.id for image in images]
    class_ids = [category.id for category in categories]
    names = [category.id if category.name is None else category.name for category in categories]
    sizes = np.array([(image.height or 0, image.width or 0) for image in images])
    sizes[~sizes.all(axis=1)] = 0

    objects = content.annotations
    owners = _positions(objects, image_ids, "image", path, problems)
    labels = _positions(objects, class_ids, "category", path, problems)
    xywh = _upright_boxes(objects, path, problems)
    areas = _areas(objects, xywh, path, problems)
    crowd = _not_scored(objects, path, problems)
    _check_annotation_ids(objects, path, problems)

    order = np.argsort(owners, kind="stable")
    split = Split(
        files=np.array([_file_name(image) for image in images]),
        image_ids=np.array([str(i) if isinstance(i, int) else json.dumps(i) for i in image_ids]),
        sizes=sizes,
        classes=np.array([str(name) for name in names]),
        class_ids=np.array([json.dumps(id_) for id_ in class_ids]),
        images=owners[order],
        xywh=xywh[order],
        labels=labels[order],
        areas=areas[order],
        crowd=crowd[order],
    )
    if all(image.neg_category_ids is not None for image in images):
        split = replace(
            split,
            lvis_rules=np.array([True]),
            absent=_pairs([image.neg_category_ids for image in images], class_ids),
            incomplete=_pairs([image.not_exhaustive_category_ids for image in images], class_ids),
        )
    return Annotations(split, np.setdiff1d(_parents(categories), labels))


def _file_name(image: Image) -> str:
    if image.file_name:
        return image.file_name.replace("\\", "/")
    # With its folder, as in val2017/1.jpg, because an LVIS split mixes the folders of COCO.
    return "/".join(str(image.coco_url or "").split("/")[-2:])


def _upright_boxes(objects: Sequence[Annotation], path: Path, problems: Problems) -> Array:
    xywh = boxes_of(objects)
    turned = 0
    for row, annotation in enumerate(objects):
        if isinstance(annotation.attributes, dict):
            with suppress(ValueError):  # the user's own attribute of that name
                if degrees := parse_number(str(annotation.attributes.get("rotation", 0))):
                    xywh[row] = box_of_turned(annotation.bbox, degrees)
                    turned += 1
    problems.add("repaired", path, "turned boxes, replaced by the upright box around them", turned)
    return xywh


def _areas(objects: Sequence[Annotation], xywh: Array, path: Path, problems: Problems) -> Array:
    """[G] The stated area where it can be a mask's, and otherwise the box's."""
    stated = np.array([annotation.area or 0.0 for annotation in objects])
    width, height = xywh[:, 2], xywh[:, 3]
    missing = stated <= 0
    problems.add(
        "repaired", path, "boxes with no area, given width times height", int(missing.sum())
    )

    # A mask lies inside its box and spans it. The bounds are loose because COCO's own masks reach
    # 1.4 times their box, and stray cases are left alone so that COCO scores as published.
    too_large = stated > 2 * (width + 1) * (height + 1)
    too_small = stated < np.maximum(width, height) / 4
    wrong = (too_large | too_small) & ~missing & (width > 0) & (height > 0)
    if wrong.sum() > 0.5 * (~missing).sum():  # then the rest fit only by chance
        wrong = ~missing
    elif wrong.sum() <= 0.01 * len(objects):
        wrong[:] = False
    what = "areas that cannot be the mask's, replaced by width times height"
    problems.add("repaired", path, what, int(wrong.sum()))
    return np.where(missing | wrong, width * height, stated)


def _not_scored(objects: Sequence[Annotation], path: Path, problems: Problems) -> Array:
    """[G] Crowds, and objects that are flagged to be left out as crowds are."""
    crowd = np.array([bool(annotation.iscrowd) for annotation in objects], dtype=bool)
    flagged = np.zeros_like(crowd)
    for row, annotation in enumerate(objects):
        if annotation.ignore or annotation.difficult or annotation.attributes:
            attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
            flags = [annotation.ignore, annotation.difficult]
            flags += [attributes.get("ignore"), attributes.get("difficult")]
            flagged[row] = any(map(is_set, flags))
    what = "objects flagged `ignore` or `difficult`, like crowds neither trained on nor scored"
    problems.add("dropped", path, what, int((flagged & ~crowd).sum()))
    return crowd | flagged


def _check_annotation_ids(objects: Sequence[Annotation], path: Path, problems: Problems) -> None:
    ids = [annotation.id for annotation in objects if isinstance(annotation.id, int | str)]
    what = (
        "annotation ids that are 0 or repeated; "
        "they are not used here, but pycocotools would score lower"
    )
    problems.add("repaired", path, what, len(ids) - len(set(ids) - {0}))


def _pairs(ids_by_image: Sequence[list[Id] | None], class_ids: Sequence[Id]) -> Array:
    """[N, 2] An image and a label, for each of the image's class ids that is listed."""
    lists = [ids or [] for ids in ids_by_image]
    images = np.repeat(np.arange(len(lists)), [len(ids) for ids in lists])
    labels = positions_in(class_ids, [id_ for ids in lists for id_ in ids])
    return np.column_stack([images, labels])[labels >= 0]


def _parents(categories: Sequence[Category]) -> Array:
    """A child may share its parent's name, and then names itself as its parent."""
    parent_names = {str(category.supercategory) for category in categories}
    return np.flatnonzero(
        [
            str(category.name) in parent_names and category.supercategory != category.name
            for category in categories
        ]
    )


def _id_order(id_: Id) -> tuple[int, str]:
    """Numbers sort by value whether or not they are quoted."""
    return len(str(id_)), str(id_)


def _positions(
    objects: Sequence[Annotation], ids: Sequence[Id], kind: str, path: Path, problems: Problems
) -> Array:
    """[G] Where each object's `{kind}_id` stands in `ids`."""
    repeated = [id_ for id_, times in Counter(map(str, ids)).items() if times > 1]
    problems.add("error", path, f"ids given to more than one {kind}", repeated)

    used, which = distinct(objects, f"{kind}_id")
    positions = positions_in(ids, used)
    report_unlisted(used, which, positions, kind, path, problems)
    requoted = [
        id_
        for id_, position in zip(used, positions.tolist(), strict=True)
        if position >= 0 and id_ != ids[position]
    ]
    what = f"{kind} ids that are quoted in one place and not in another"
    problems.add("repaired", path, what, requoted)
    return positions[which]


def report_unlisted(
    ids: Sequence[Id], which: Array, positions: Array, kind: str, path: Path, problems: Problems
) -> None:
    """An error for the `ids` whose position is -1. `which` [records] is each record's id."""
    unlisted = np.flatnonzero(positions < 0).tolist()
    names = [f"{ids[k]} (first in record {np.argmax(which == k)})" for k in unlisted[:3]]
    names += [str(ids[k]) for k in unlisted[3:]]
    problems.add("error", path, f"{kind} ids that the annotation file does not list", names)
