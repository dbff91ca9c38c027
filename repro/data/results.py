"""A result file, with its images and classes looked up in the ground truth."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repro.collector import collector_paused
from repro.data.annotations import report_unlisted
from repro.data.place import plain_name, without_suffix
from repro.data.problems import Problems
from repro.data.records import (
    Result,
    boxes_of,
    distinct,
    match_classes,
    positions_in,
    read_result_records,
)
from repro.data.split import Array, Detections, Split


class References(NamedTuple):
    """How D results refer to the truth's images, or to its classes."""

    keys: list[Any]  # the N different ids or names in the file
    which: Array  # [D] each result's key
    positions: Array  # [N] what each key means in the truth; -1 if nothing
    by_name: bool = False


@dataclass(frozen=True)
class ResultFile:
    images: References
    classes: References
    xywh: Array  # [D, 4]
    scores: Array  # [D]

    @cached_property
    def rows_by_image(self) -> tuple[Array, Array]:
        """The results' rows [D], sorted by image key, and where each key's rows begin [N + 1]."""
        rows = np.argsort(self.images.which, kind="stable")
        return rows, np.cumulative_sum(np.bincount(self.images.which), include_initial=True)

    def detections(self) -> Detections:
        """Those whose image and class the truth has."""
        images = self.images.positions[self.images.which]
        labels = self.classes.positions[self.classes.which]
        detections = Detections.in_order(images, self.xywh, self.scores, labels)
        known = (detections.images >= 0) & (detections.labels >= 0)
        return detections if known.all() else detections.subset(known)


@collector_paused()
def read_result_file(
    path: Path, truth: Split, problems: Problems, *, proposals: bool
) -> ResultFile:
    """Proposals have no class, whatever the file says."""
    records = read_result_records(path, problems)
    images = _images_by_name(records, truth, path, problems)
    images = images or _images_by_id(records, truth, path, problems)
    if proposals:
        classes = References([None], np.zeros(len(records), np.int64), np.zeros(1, np.int64))
    else:
        classes = _classes(records, truth, path, problems)
    scores = np.fromiter(map(attrgetter("score"), records), np.float64, len(records))
    return ResultFile(images, classes, boxes_of(records), scores)


def user_ids(ids: Array) -> list[Any]:
    """A split's ids as the user wrote them."""
    return json.loads(f"[{','.join(ids.tolist())}]")


def match_files(names: Sequence[object], files: Sequence[str]) -> Array:
    """[names] Which of the `files` each name or stem means; -1 if none, or if that is unclear.

    Of the files with that stem, it is the one whose path ends most like the name.
    """
    by_stem = defaultdict(list)
    for image, file in enumerate(map(plain_name, files)):
        by_stem[_stem(file)].append((image, file))
    by_path = {file: image for entries in by_stem.values() for image, file in entries}

    positions = np.full(len(names), -1)
    for row, name in enumerate(plain_name(str(name)) for name in names):
        if name in by_path:
            positions[row] = by_path[name]
            continue
        # A stem may hold dots itself, as Roboflow's do.
        candidates = by_stem.get(_stem(f"{name}.jpg")) or by_stem.get(_stem(name), [])
        if len(candidates) > 1:
            candidates = [entry for entry in candidates if _one_ends_the_other(name, entry[1])]
        if len(candidates) == 1:
            positions[row] = candidates[0][0]
    return positions


def _stem(name: str) -> str:
    """Tools write the stem 000139 as the number 139."""
    stem = without_suffix(name.rpartition("/")[2])
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


def _one_ends_the_other(first: str, second: str) -> bool:
    first, second = f"/{without_suffix(first)}", f"/{without_suffix(second)}"
    return first.endswith(second) or second.endswith(first)


def _images_by_name(
    records: Sequence[Result], truth: Split, path: Path, problems: Problems
) -> References | None:
    """None unless both files have names that tell the images apart."""
    if not records or records[0].file_name is None:
        return None
    names, which = distinct(records, "file_name")
    files = truth.files.tolist()
    if None in names or len(set(files)) < len(files) or "" in files:
        return None
    positions = match_files(names, files)
    if (positions < 0).all():
        what = "file names that the annotations do not have, so the image ids are used"
        problems.add("warning", path, what, names)
        return None

    # A name that is spelled as in the truth keeps its image from the others of the same stem.
    exact = positions_in(files, names)
    positions = np.where((exact < 0) & np.isin(positions, exact), -1, positions)
    positions = np.where(exact >= 0, exact, positions)
    uses = Counter(positions.tolist())
    pairs = list(zip(names, positions.tolist(), strict=True))
    clashing = [name for name, image in pairs if image >= 0 and uses[image] > 1]
    problems.add("error", path, "different file names that fit the same annotated image", clashing)
    unknown = [name for name, image in pairs if image < 0]
    problems.add("dropped", path, "images that the annotations do not list", unknown)
    return References(names, which, positions, by_name=True)


def _images_by_id(
    records: Sequence[Result], truth: Split, path: Path, problems: Problems
) -> References:
    ids, which = distinct(records, "image_id")
    listed = user_ids(truth.image_ids)
    positions = positions_in(listed, ids)
    if (positions < 0).any():
        # The ids of VOC and YOLO data are stems themselves, such as 000139.
        for files in (truth.files.tolist(), [f"{id_}.jpg" for id_ in listed]):
            as_names = match_files(ids, files)
            if (as_names >= 0).all() and len(set(as_names.tolist())) == len(ids):
                problems.add("repaired", path, "image ids that are the names of files", ids)
                return References(ids, which, as_names)
    report_unlisted(ids, which, positions, "image", path, problems)
    return References(ids, which, positions)


def _classes(records: Sequence[Result], truth: Split, path: Path, problems: Problems) -> References:
    ids, which = distinct(records, "category_id")
    classes = References(ids, which, positions_in(user_ids(truth.class_ids), ids))
    if named := _classes_by_name(records, truth):
        labels = named.positions[named.which]
        renumbered = np.unique(labels[(labels != classes.positions[which]) & (labels >= 0)])
        what = "classes with another id than in the annotations, matched by name"
        problems.add("repaired", path, what, truth.classes[renumbered].tolist())
        classes = named
    keys, which, positions, _ = classes
    if None in keys:
        what = "results with no category_id; for proposals, add --proposals"
        problems.add("error", path, what, int((which == keys.index(None)).sum()))
    elif (positions < 0).all():
        report_unlisted(keys, which, positions, "category", path, problems)
    else:
        counts = np.bincount(which)
        unlisted = [
            f"{keys[key]} ({counts[key]} of {len(records)} detections)"
            for key in np.flatnonzero(positions < 0)
        ]
        what = "classes that the annotations do not list, whose detections are left out"
        problems.add("dropped", path, what, unlisted)
    return classes


def _classes_by_name(records: Sequence[Result], truth: Split) -> References | None:
    """Names decide where there are any, because splits often number their classes differently."""
    if not records or records[0].category is None:
        return None
    names, which = distinct(records, "category")
    # A name may stand twice, as that of a Roboflow parent does. Then the one with objects is meant.
    used = np.unique(truth.labels)
    in_use = truth.classes[used].tolist()
    if None in names or len(set(in_use)) < len(in_use):
        return None
    positions = match_classes(truth.classes.tolist(), names)
    among_used = match_classes(in_use, names)
    positions[among_used >= 0] = used[among_used[among_used >= 0]]
    return References(names, which, positions, by_name=True) if (positions >= 0).any() else None
