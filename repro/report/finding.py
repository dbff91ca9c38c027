"""What a harness other than `reproduce` found, stored so that `report` can show any kind alike."""

import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
lazy from matplotlib.figure import Figure

from repro.errors import InputError
from repro.files import read_json, refuse_newer_format, write_text
from repro.report.grid import Grid
lazy from repro.report.style import save

FORMAT = 1
SUFFIX = ".finding.json"


class Finding(BaseModel, frozen=True):
    format: int = FORMAT
    topic: Literal["anchors", "parity", "throughput"]
    answer: str  # in one sentence
    passed: bool | None = None  # None if there is no verdict
    tables: list[Grid]
    plots: list[str] = []  # PNG files beside it
    data: Any = None  # what `--json` prints
    environment: dict[str, str] = {}
    command: list[str] = Field(default_factory=lambda: sys.argv[1:])
    ended: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def save(self, folder: Path, name: str, figures: Mapping[str, Figure] | None = None) -> None:
        """Writes NAME.finding.json, NAME.md, and NAME-KEY.png and .pdf for each figure."""
        plots = [f"{name}-{key}.png" for key in figures or {}]
        if figures:
            for file, figure in zip(plots, figures.values(), strict=True):
                save(figure, folder / file)
        write_text(folder / f"{name}.md", "\n".join(table.markdown() for table in self.tables))
        write_text(
            folder / f"{name}{SUFFIX}",
            self.model_copy(update={"plots": plots}).model_dump_json(indent=1) + "\n",
        )

    def show(self) -> None:
        for table in self.tables:
            table.show()


def read_finding(path: Path) -> Finding:
    try:
        return Finding.model_validate(refuse_newer_format(read_json(path), FORMAT, path))
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Run its command again, or delete it.") from error
