"""The record of a run. It is written last, so a folder without one holds an unfinished run."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from repro.errors import InputError
from repro.files import read_json, refuse_newer_format, write_text
from repro.metrics.summary import Summary
from repro.runs.job import LOG, RECORD, Action, Precision

FORMAT = 1


class Context(BaseModel, frozen=True):
    """What all runs of one command share, as a report states it."""

    recipe: str
    base_recipe: str  # the built-in one that it is or extends
    profile: str
    changes: dict[str, Any]  # settings that the user replaced
    departures: dict[str, str]  # of the recipe from the paper
    data: str
    data_fingerprint: str
    train_images: int
    val_images: int
    comparable: bool  # with published numbers: the whole unchanged recipe, on real COCO
    device: str
    precision: Precision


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
    context: Context
    environment: dict[str, str]
    command: list[str]
    ended: str  # UTC, ISO 8601
    train_seconds: float
    summary: Summary | None = None
    table: int | str | None = None  # these two are given for a row of the user's own
    title: str = ""

    @property
    def code(self) -> str:
        return self.name.rpartition("-")[2]

    def save(self, folder: Path) -> None:
        write_text(folder / RECORD, self.model_dump_json(indent=1) + "\n")


def read_record(folder: Path) -> Record | None:
    if not (path := folder / RECORD).exists():
        return None
    try:
        return Record.model_validate(refuse_newer_format(read_json(path), FORMAT, path))
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged. Delete it, and the run's result is recorded again."
        ) from error


def read_log(folder: Path) -> list[dict[str, Any]]:
    """One entry per finished step. A line that a kill cut short is not one."""
    lines = (folder / LOG).read_text().splitlines(keepends=True) if (folder / LOG).exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]
