"""The record of a run. It is written last, so a folder without one holds an unfinished run."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from repro.backend.run_files import LOG, RECORD, SPEC
from repro.backend.spec import Action, Precision
from repro.data.split import Split
from repro.errors import InputError
from repro.files import read_json, refuse_newer_format, write_text
from repro.metrics.summary import Summary
from repro.runs.migration import from_format_1

FORMAT = 2


class Setup(BaseModel, frozen=True):
    """What all runs of one table share, as its notes state it."""

    key: str
    recipe: str
    base_recipe: str  # the built-in one that it is or extends
    profile: str
    changes: dict[str, Any]  # the settings of every row that the user changed
    departures: dict[str, str]  # of the recipe from the paper
    data: str
    data_fingerprint: str
    train_images: int
    val_images: int
    device: str
    precision: Precision


class Place(BaseModel, frozen=True):
    """Where a run stands in a table. `repro.runs.key` explains the keys."""

    setup: Setup
    table: int | str
    row: str
    title: str  # as the row is defined
    changes: dict[str, Any]  # where a built-in row is not as it comes
    comparable: bool  # with published numbers: the whole unchanged recipe, on all of COCO
    experiment: str
    code: str  # that it counts as; after `--resume`, other code than it began with
    against: str | None = None  # the row that a row of the user's is judged against
    absences: dict[str, str] = {}  # why an implementation cannot run the row, by its name
    overrides: str = ""  # the row's changes to this implementation's config, as JSON

    @property
    def cell(self) -> tuple[str, ...]:
        """Equal for runs of one implementation that differ by seed alone."""
        return self.setup.key, self.row, self.experiment, self.code, self.overrides


class Record(BaseModel, frozen=True):
    format: int = FORMAT
    status: Literal["finished", "failed"]
    error: str | None = None
    name: str  # of its folder
    row: str
    impl: str
    action: Action
    seed: int
    settings: dict[str, Any]  # the resolved recipe
    places: list[Place]  # one for each table that has asked for it
    environment: dict[str, str]
    command: list[str]
    ended: str  # UTC, ISO 8601
    train_seconds: float
    summary: Summary | None = None
    cost: dict[str, float] = {}  # parameters, and the flops and latency_seconds of one prediction

    @property
    def code(self) -> str:
        """That the run began with."""
        return self.name.rpartition("-")[2]

    def save(self, folder: Path) -> None:
        write_text(folder / RECORD, self.model_dump_json(indent=1) + "\n")


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    content = refuse_newer_format(read_json(path), FORMAT, path)
    try:
        return Record.model_validate(from_format_1(content) if content["format"] == 1 else content)
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or is not a record of fpn-repro. If it is one, delete it, and "
            "the run's command records the result again."
        ) from error


def read_log(folder: Path, name: str = LOG) -> list[dict[str, Any]]:
    """An entry for each step, or for each validation. A line that a kill cut short is not one."""
    file = folder / name
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def validation_split(folder: Path) -> Split:
    """That of the kept run in `folder`, also after its --out folder has been moved."""
    name = Path(read_json(folder / SPEC)["val_split"]).name
    file = folder.resolve().parent.parent / "data" / name
    if not file.is_file():
        raise InputError(f"The validation split of {folder} is missing: there is no file {file}.")
    return Split.load(file)
