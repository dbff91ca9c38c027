"""A gate's reference: a small JSON file, with the fixed weights and their boxes beside it."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from repro.code_digest import imported_code
from repro.data.split import Detections
from repro.errors import InputError
from repro.files import PACKAGE, atomic, file_digest, read_json, refuse_newer_format, write_text
from repro.metrics.recall import Scores
from repro.runs.implementations import implementation
from repro.settings.yaml_files import explain

# Format 1 has no scores with the other pooling, and only the fixed weights' 20 best boxes. Its
# fingerprint of a data set covers only the end of each image, and it digests code as plain text.
FORMAT = 2
Task = Literal["rpn", "faster"]
Part = Literal["rpn", "detector", "other_pooling"]
BoxSet = Literal["fixed", "other_pooling", "first_seed"]
_PROFILES_OF_FORMAT_1 = {"demo": "tiny", "quick": "small"}  # the same settings, by their names now
_BOXES = ".npz"
_WEIGHTS = ".safetensors"
# Beside an implementation's own code, these decide its scores.
_SHARED_CODE = ("repro.data.dataset", "repro.metrics.summary", "repro.settings.catalog")


class Scored(BaseModel, frozen=True):
    rpn: Scores = {}  # of proposals
    detector: Scores = {}
    other_pooling: Scores = {}  # of the detector, with the RoI pooling that its recipe does not use
    per_class: dict[str, float | None] = {}


class Reference(BaseModel, frozen=True):
    format: int = FORMAT
    kind: Literal["model", "results"]  # of our own training, or of anyone's result file
    task: Task
    data: str
    data_fingerprint: str
    commit: str | None = None
    impl: str = "repro"
    precision: str | None = None
    flags: dict[str, Any] = {}  # that it was recorded with; paths are relative to the file
    recipe: dict[str, Any] = {}  # resolved
    environment: dict[str, str] = {}
    fixed: Scored  # of the fixed weights, or of the result file
    seeds: list[Scored] = []
    files: dict[str, str] = {}  # suffix -> digest, of the files beside it
    code: dict[str, str] = {}  # file -> digest


class Measurement(NamedTuple):
    reference: Reference
    boxes: dict[BoxSet, Detections]  # behind its scores
    weights: Path | None = None

    def but(self, **changes: Any) -> Self:
        """With these fields of the reference replaced."""
        return self._replace(reference=self.reference.model_copy(update=changes))


def refuse_overwriting(file: Path, overwrite: bool) -> None:
    if file.suffix in (_BOXES, _WEIGHTS) or file.is_dir():
        raise InputError(f"A reference is a JSON file, such as gate.json, not {file}.")
    for path in (file, file.with_suffix(_BOXES), file.with_suffix(_WEIGHTS)):
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. To replace it, add --overwrite.")


def save(measurement: Measurement, file: Path) -> None:
    _save_boxes(measurement.boxes, file.with_suffix(_BOXES))
    if measurement.weights:
        with atomic(file.with_suffix(_WEIGHTS)) as partial:
            shutil.copyfile(measurement.weights, partial)
    files = {
        suffix: file_digest(file.with_suffix(suffix)) for suffix in _suffixes(measurement.reference)
    }
    flags = dict(measurement.reference.flags)
    for name, value in flags.items():
        if isinstance(value, Path):
            flags[name] = {"path": Path(os.path.relpath(value, file.parent)).as_posix()}
    stored = measurement.but(files=files, flags=flags).reference
    write_text(file, stored.model_dump_json(indent=1) + "\n")


def load(file: Path) -> Measurement:
    try:
        reference = Reference.model_validate(refuse_newer_format(read_json(file), FORMAT, file))
    except ValidationError as error:
        raise InputError(f"{file} is not a gate reference: {explain(error)}.") from error
    for suffix in _suffixes(reference):
        beside = file.with_suffix(suffix)
        if not beside.is_file() or file_digest(beside) != reference.files.get(suffix):
            raise InputError(
                f"{beside} is missing, or is not the file that {file.name} was recorded with."
            )
    flags = {
        name: file.parent / value["path"] if isinstance(value, dict) else value
        for name, value in reference.flags.items()
    }
    if reference.format == 1 and flags.get("profile") in _PROFILES_OF_FORMAT_1:
        flags["profile"] = _PROFILES_OF_FORMAT_1[flags["profile"]]
    weights = file.with_suffix(_WEIGHTS).resolve() if reference.kind == "model" else None
    return Measurement(reference, _load_boxes(file.with_suffix(_BOXES)), weights).but(flags=flags)


def code_digests(impl: str) -> dict[str, str]:
    files = implementation(impl).code().files | imported_code(*_SHARED_CODE).files
    return {file: files[file] for file in sorted(files) if not file.endswith("__init__.py")}


def git(*arguments: str, folder: Path = PACKAGE.parent) -> str | None:
    """Its output, or None if it fails. By default in the checkout that this code runs from."""
    if not shutil.which("git") or (folder == PACKAGE.parent and not (folder / ".git").exists()):
        return None
    finished = subprocess.run(
        ["git", *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    return None if finished.returncode else finished.stdout.strip()


def commit(folder: Path = PACKAGE.parent) -> str | None:
    name = git("rev-parse", "--short=10", "HEAD", folder=folder)
    edits = git(
        "--no-optional-locks", "status", "--porcelain", "--untracked-files=no", folder=folder
    )
    return f"{name} with edits" if name and edits else name


def _suffixes(reference: Reference) -> list[str]:
    """Of the files beside it."""
    return [_BOXES, _WEIGHTS] if reference.kind == "model" else [_BOXES]


def _save_boxes(boxes: dict[BoxSet, Detections], file: Path) -> None:
    arrays = {
        f"{box_set}.{column}": values
        for box_set, detections in boxes.items()
        for column, values in detections.arrays().items()
    }
    with atomic(file) as partial:
        np.savez_compressed(partial, allow_pickle=False, **arrays)


def _load_boxes(file: Path) -> dict[BoxSet, Detections]:
    columns: dict[Any, dict[str, Any]] = {}
    with np.load(file, allow_pickle=False) as arrays:
        for name, values in arrays.items():
            box_set, _, column = name.rpartition(".")
            columns.setdefault(box_set or "fixed", {})[column] = values  # format 1 names no set
    return {box_set: Detections(**arrays) for box_set, arrays in columns.items()}
