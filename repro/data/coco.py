"""Reads annotations of any format, and COCO result files."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from repro.collector import collector_paused
from repro.data.annotations import Annotations, as_arrays
from repro.data.cache import cached, stamps
from repro.data.place import Place
from repro.data.problems import Problem, Problems
from repro.data.records import AnnotationFile, read_annotation_records
from repro.data.results import read_result_file
from repro.data.split import Array, Detections, Split
from repro.errors import InputError
lazy from repro.data.layouts import scored_place
lazy from repro.data.voc import read_voc
lazy from repro.data.yolo import read_yolo

_CACHED_FROM_BYTES = 16 << 20


def read_annotations(
    path: Path, image_folder: Path | None = None, problems: Problems | None = None
) -> Split:
    """Of a COCO file, or of the validation split of a data set in any layout.

    Raises for any error in them. Lesser problems are added to `problems`.
    """
    problems = problems or Problems()
    if path.is_dir() or path.suffix.lower() in (".yaml", ".yml", ".txt"):
        place = scored_place(path)
    else:
        place = Place(path, path.parent)
    annotations = parse_annotations(place, problems)
    problems.raise_errors()
    assert annotations is not None
    return in_folder(annotations.split, image_folder) if image_folder else annotations.split


def read_results(path: Path, truth: Split, *, proposals: bool = False) -> Detections:
    """A result file as it stands. Commands use `read_scored`, which also looks for misreadings."""
    problems = Problems()
    results = read_result_file(path, truth, problems, proposals=proposals)
    problems.raise_errors()
    return results.detections()


def in_folder(split: Split, folder: Path) -> Split:
    # A Path for each of 100,000 files would take several times as long.
    files = [os.path.join(folder, name) for name in split.files.tolist()]  # noqa: PTH118
    return replace(split, files=np.array(files))


@collector_paused()
def parse_annotations(place: Place, problems: Problems) -> Annotations | None:
    """None if there are errors in the annotations, which are then among the `problems`."""
    path = place.annotations
    [stamp] = stamps([path]).tolist()
    is_large_file = place.format == "coco" and stamp[0] > _CACHED_FROM_BYTES
    cache_name = ["annotations", str(path.resolve())]
    arrays = cached(cache_name, str(stamp), lambda: _parse(place), worthwhile=is_large_file)

    rows = json.loads(arrays.pop("problems").item())
    found = [Problem(*row)._replace(file=str(path)) for row in rows]
    problems.found += found
    if Problems(found).errors:
        return None
    groupings = arrays.pop("groupings")
    return Annotations(Split(**arrays), groupings)


def _parse(place: Place) -> dict[str, Array]:
    """The annotations and their problems, in the form that the cache keeps."""
    problems = Problems()
    arrays: dict[str, Array] = {}
    try:
        if content := read_records(place, problems):
            split, groupings = as_arrays(content, place.annotations, problems)
            arrays = split.arrays() | {"groupings": groupings}
    except InputError as error:
        problems.add("error", place.annotations, "unreadable", [str(error).rstrip(".")])
    return arrays | {"problems": np.array(json.dumps(problems.found))}


def read_records(place: Place, problems: Problems) -> AnnotationFile | None:
    """In the order of their file. None if they have errors."""
    match place.format:
        case "coco":
            return read_annotation_records(place.annotations, problems)
        case "voc":
            return read_voc(place, problems)
        case "yolo":
            return read_yolo(place, problems)
