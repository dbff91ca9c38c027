"""A table's measured runs set beside each other and beside published numbers."""

import csv
import math
import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from repro.errors import listing
from repro.files import RESOURCES
from repro.runs.record import Context, Record

PROPOSAL_METRICS = ("AR100", "AR1000", "AR1000s", "AR1000m", "AR1000l")
DETECTION_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
SHORTFALL_ALLOWED = 1.0  # points below a published number that still count as reproduced


@dataclass
class Cell:
    """One implementation's runs of one row."""

    runs: dict[int, tuple[Record, Path]] = field(default_factory=dict)  # by seed
    caveat: str = ""
    absence: str = "not run"  # what to say if there are no runs: also "failed" or "ours only"

    def remark(self, text: str) -> None:
        self.caveat = f"{self.caveat}; {text}" if self.caveat else text

    def note_failures(self, seeds: list[int]) -> None:
        if seeds:
            self.absence = "failed"
            self.remark(f"seed {listing(seeds)} failed")

    def values(self, metric: str) -> dict[int, float]:
        scores = {
            seed: record.summary.scores[metric]
            for seed, (record, _) in self.runs.items()
            if record.summary
        }
        return {seed: score for seed, score in scores.items() if score is not None}

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values.values()) if values else None


class Agreement(NamedTuple):
    difference: float  # ours less the other's, over the seeds that both ran
    allowed: float

    @property
    def holds(self) -> bool:
        return abs(self.difference) <= self.allowed


@dataclass
class Line:
    row: str
    title: str
    cells: dict[str, Cell]  # by implementation

    @property
    def folders(self) -> frozenset[Path]:
        return frozenset(folder for cell in self.cells.values() for _, folder in cell.runs.values())


@dataclass
class Comparison:
    table: int | str
    proposals: bool  # AR of proposals, rather than AP of detections
    context: Context
    lines: list[Line]

    @property
    def name(self) -> str:
        return f"table{self.table}" if isinstance(self.table, int) else self.table

    @property
    def metrics(self) -> tuple[str, ...]:
        return PROPOSAL_METRICS if self.proposals else DETECTION_METRICS

    @property
    def headline(self) -> str:
        return "AR1000" if self.proposals else "AP"

    @property
    def contents(self) -> Hashable:
        """Equal for comparisons that show the same."""
        runs = [(line.row, line.title, folder) for line in self.lines for folder in line.folders]
        return self.table, self.context.data, frozenset(runs)

    def short(self, row: str) -> str:
        """A row's name within its table: `c` for `1c`."""
        return row.removeprefix(str(self.table)) if isinstance(self.table, int) else row

    def published(self, line: Line) -> tuple[str, dict[str, float]]:
        """The source and its numbers. A recipe is compared only with results of that recipe."""
        return _published().get((self.context.base_recipe, line.row), ("", {}))

    def agreement(self, line: Line, other: str) -> Agreement | None:
        """Two sides agree within 2 points (0.5 at full scale on COCO), or two standard errors if that is more.

        For one seed both start from the same weights and see the same images, so the error is that of the pairs.
        """
        ours, theirs = (line.cells[impl].values(self.headline) for impl in ("repro", other))
        if not (gaps := [ours[seed] - theirs[seed] for seed in ours if seed in theirs]):
            return None
        error = statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0.0
        return Agreement(
            statistics.fmean(gaps), max(0.5 if self.context.comparable else 2.0, 2 * error)
        )

    def differs(self) -> bool:
        found = (
            self.agreement(line, impl)
            for line in self.lines
            for impl in line.cells
            if impl != "repro"
        )
        return any(agreement and not agreement.holds for agreement in found)

    def gap_to_published(self, line: Line, impl: str) -> float | None:
        measured, published = (
            line.cells[impl].mean(self.headline),
            self.published(line)[1].get(self.headline),
        )
        if not self.context.comparable or measured is None or published is None:
            return None
        return measured - published

    def falls_short(self) -> bool:
        gaps = (self.gap_to_published(line, impl) for line in self.lines for impl in line.cells)
        return any(gap is not None and gap < -SHORTFALL_ALLOWED for gap in gaps)


@cache
def _published() -> dict[tuple[str, str], tuple[str, dict[str, float]]]:
    numbers: dict[tuple[str, str], tuple[str, dict[str, float]]] = {}
    with (RESOURCES / "results" / "published.csv").open(encoding="utf-8", newline="") as file:
        for entry in csv.DictReader(file):
            scores = numbers.setdefault((entry["recipe"], entry["row"]), (entry["source"], {}))[1]
            scores[entry["metric"]] = float(entry["value"])
    return numbers
