"""A gate's reference: a small JSON file, with the fixed weights and their boxes beside it."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from repro.code_digest import imported_code
from repro.data.split import Detections
from repro.errors import InputError
from repro.files import (
    PACKAGE,
    atomic,
    file_digest,
    read_json,
    refuse_newer_format,
    write_text,
)
from repro.metrics.recall import Scores
from repro.runs.implementations import implementation
from repro.settings.yaml_files import explain

FORMAT = 2  # in format 1, the fingerprint of a data set covers only the end of each image
Task = Literal["rpn", "faster"]
# Beside an implementation's own code, these decide its scores.
_SHARED_CODE = ("repro.data.dataset", "repro.metrics.summary", "repro.settings.catalog")


class Scored(BaseModel, frozen=True):
    rpn: Scores = {}  # of proposals
    detector: Scores = {}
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
    boxes: Detections  # behind `reference.fixed`
    weights: Path | None = None


def refuse_overwriting(file: Path, overwrite: bool) -> None:
    if file.suffix in (".npz", ".safetensors") or file.is_dir():
        raise InputError(f"A reference is a JSON file, such as gate.json, not {file}.")
    for one in (file, file.with_suffix(".npz"), file.with_suffix(".safetensors")):
        if one.exists() and not overwrite:
            raise InputError(f"{one} exists. To replace it, add --overwrite.")


def save(measurement: Measurement, file: Path) -> None:
    measurement.boxes.save(file.with_suffix(".npz"))
    if measurement.weights:
        with atomic(file.with_suffix(".safetensors")) as partial:
            shutil.copyfile(measurement.weights, partial)
    files = {
        suffix: file_digest(file.with_suffix(suffix))
        for suffix in [".npz", ".safetensors"][: 1 + bool(measurement.weights)]
    }
    flags = {
        name: {"path": Path(os.path.relpath(value, file.parent)).as_posix()}
        if isinstance(value, Path)
        else value
        for name, value in measurement.reference.flags.items()
    }
    write_text(
        file,
        measurement.reference.model_copy(update={"files": files, "flags": flags}).model_dump_json(
            indent=1
        )
        + "\n",
    )


def load(file: Path) -> Measurement:
    try:
        reference = Reference.model_validate(refuse_newer_format(read_json(file), FORMAT, file))
    except ValidationError as error:
        raise InputError(f"{file} is not a gate reference: {explain(error)}.") from error
    for suffix in [".npz", ".safetensors"][: 1 + (reference.kind == "model")]:
        if not (beside := file.with_suffix(suffix)).is_file() or file_digest(
            beside
        ) != reference.files.get(suffix):
            raise InputError(
                f"{beside} is missing, or is not the file that {file.name} was recorded with."
            )
    flags = {
        name: file.parent / value["path"] if isinstance(value, dict) else value
        for name, value in reference.flags.items()
    }
    weights = file.with_suffix(".safetensors").resolve() if reference.kind == "model" else None
    return Measurement(
        reference.model_copy(update={"flags": flags}),
        Detections.load(file.with_suffix(".npz")),
        weights,
    )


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
    edited = git(
        "--no-optional-locks", "status", "--porcelain", "--untracked-files=no", folder=folder
    )
    return name and name + " with edits" * bool(edited)
