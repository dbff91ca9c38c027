"""A table's measured runs, set beside each other and beside published numbers."""

import csv
import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repro.files import RESOURCES
from repro.metrics.agreement import Agreement, estimate, has_learned, judge
from repro.metrics.summary import Summary
from repro.runs.record import Record, Setup
from repro.settings.changes import Values, model_changes

PROPOSAL_METRICS = ("AR100", "AR1000", "AR1000s", "AR1000m", "AR1000l")
DETECTION_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
OURS = "repro"  # the implementation that the others are set beside
NOT_RUN = "not run"
SHORTFALL_ALLOWED = 1.0  # points below a published number that still count as reproduced
_MARGIN = 2.0  # points within which two implementations agree
_MARGIN_ON_COCO = 0.5


class StoredRun(NamedTuple):
    record: Record
    folder: Path


class Published(NamedTuple):
    source: str
    scores: dict[str, float]


@dataclass
class Cell:
    """One implementation's finished runs of one row."""

    runs: dict[int, StoredRun] = field(default_factory=dict)  # by seed
    remarks: list[str] = field(default_factory=list)
    absence: str = NOT_RUN  # what to say if there are no runs: also "failed" or "ours only"
    code: str = ""  # that its runs count as

    @property
    def is_shown(self) -> bool:
        """Whether it has more to say than that it was not run."""
        return bool(self.runs) or self.absence != NOT_RUN

    @property
    def summaries(self) -> dict[int, Summary]:
        return {seed: run.record.summary for seed, run in self.runs.items() if run.record.summary}

    def values(self, metric: str) -> dict[int, float]:
        scores = {seed: summary.scores[metric] for seed, summary in self.summaries.items()}
        return {seed: score for seed, score in scores.items() if score is not None}

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values.values()) if values else None


@dataclass
class Line:
    row: str
    title: str
    cells: dict[str, Cell]  # by implementation
    changes: Values = field(default_factory=dict)  # where a built-in row is not as it comes
    comparable: bool = False  # with published numbers: the whole unchanged recipe, on all of COCO
    plain_title: str = ""  # without the changes that leave the architecture as it is
    has_papers_architecture: bool = True  # which the paper's claims are about
    against: str | None = None  # the row that a row of the user's is judged against

    @property
    def is_the_papers(self) -> bool:
        return not model_changes(self.changes)

    @property
    def runs(self) -> list[StoredRun]:
        return [run for cell in self.cells.values() for run in cell.runs.values()]

    @property
    def margin(self) -> float:
        return _MARGIN_ON_COCO if self.comparable else _MARGIN


@dataclass
class Comparison:
    table: int | str
    proposals: bool  # AR of proposals, rather than AP of detections
    setup: Setup
    lines: list[Line]
    runs_elsewhere: int = 0  # of this setup, but of other code or other definitions of the rows
    was_asked_for: bool = False  # by the command that is running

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
    def implementations(self) -> list[str]:
        return list(dict.fromkeys(impl for line in self.lines for impl in line.cells))

    @property
    def records(self) -> list[Record]:
        return [run.record for line in self.lines for run in line.runs]

    @property
    def images_seen(self) -> int:
        """In training, by the longest of its runs."""
        schedules = [record.settings["train"] for record in self.records]
        return max((train["steps"] * train["batch"] for train in schedules), default=0)

    @property
    def contents(self) -> Hashable:
        """Equal for comparisons that show the same."""
        runs = [(line.row, line.title, run.folder) for line in self.lines for run in line.runs]
        return self.table, self.setup.key, frozenset(runs)

    def short(self, row: str) -> str:
        """A row's name within its table: `c` for `1c`."""
        return row.removeprefix(str(self.table)) if isinstance(self.table, int) else row

    def label(self, line: Line) -> str:
        """Such as `(c) FPN`."""
        return f"({self.short(line.row)}) {line.plain_title}".rstrip()

    def published(self, line: Line) -> Published | None:
        """A recipe is set only beside results of that recipe."""
        published = published_rows().get((self.setup.base_recipe, line.row))
        return published if line.is_the_papers else None

    def agreement(self, line: Line, other: str) -> Agreement | None:
        """Of ours with `other`, over the seeds that both ran: those start from the same weights."""
        if other == OURS or OURS not in line.cells:
            return None
        cells = line.cells[OURS], line.cells[other]
        our_scores, their_scores = (cell.values(self.headline) for cell in cells)
        seeds = [seed for seed in our_scores if seed in their_scores]
        if not seeds:
            return None
        ours, theirs = ([cell.summaries[seed] for seed in seeds] for cell in cells)

        mean = statistics.fmean(our_scores[seed] - their_scores[seed] for seed in seeds)
        if not all(summary.headline for summary in ours + theirs):
            return Agreement("unclear", mean, advice="these runs were stored without resamples")
        pairs = zip(ours, theirs, strict=True)
        difference = estimate([np.subtract(a.headline, b.headline).tolist() for a, b in pairs])
        if difference is None:
            return Agreement("unclear", mean, advice="one seed gives no interval; try --seeds 3")
        learned = all(
            has_learned([summary.gain for summary in summaries], line.margin)
            for summaries in (ours, theirs)
        )
        return judge(difference, line.margin, learned)

    def differs(self) -> bool:
        agreements = [self.agreement(line, impl) for line in self.lines for impl in line.cells]
        return any(agreement and agreement.verdict == "DIFFERS" for agreement in agreements)

    def gap_to_published(self, line: Line, impl: str) -> float | None:
        measured = line.cells[impl].mean(self.headline)
        published = self.published(line)
        if not line.comparable or measured is None or not published:
            return None
        score = published.scores.get(self.headline)
        return None if score is None else measured - score

    def falls_short(self) -> bool:
        gaps = (self.gap_to_published(line, impl) for line in self.lines for impl in line.cells)
        return any(gap is not None and gap < -SHORTFALL_ALLOWED for gap in gaps)


@cache
def published_rows() -> dict[tuple[str, str], Published]:
    """By recipe and row."""
    numbers: dict[tuple[str, str], Published] = {}
    with (RESOURCES / "results" / "published.csv").open(encoding="utf-8", newline="") as file:
        for entry in csv.DictReader(file):
            row = entry["recipe"], entry["row"]
            published = numbers.setdefault(row, Published(entry["source"], {}))
            published.scores[entry["metric"]] = float(entry["value"])
    return numbers
