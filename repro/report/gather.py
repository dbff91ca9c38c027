"""From stored runs to tables. This is the only place that builds a table of runs."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from repro.backend.run_files import RECORD
from repro.errors import InputError, UnsupportedError, listing
from repro.report.comparison import Cell, Comparison, Line, StoredRun
from repro.runs.implementations import IMPLEMENTATIONS
from repro.runs.record import Place, read_record
from repro.settings.catalog import built_in_rows
from repro.settings.changes import flattened, model_changes
from repro.settings.recipe import Recipe

# With other values for these a row is another architecture, and its title would mislead.
_ARCHITECTURE = {
    "task",
    "pyramid.enabled",
    "pyramid.lateral",
    "pyramid.top_down",
    "rpn.levels",
    "roi.levels",
}


class _Entry(NamedTuple):
    """A run in one of its places."""

    run: StoredRun
    place: Place

    @property
    def impl(self) -> str:
        return self.run.record.impl


def stored_runs(folder: Path) -> tuple[list[StoredRun], list[str]]:
    """The training runs under `folder`, oldest first, and why any record could not be read."""
    runs, unreadable = [], []
    for file in sorted(folder.rglob(RECORD)):
        try:
            record = read_record(file.parent)
        except InputError as error:
            unreadable.append(str(error))
            continue
        if record and record.action == "train" and record.impl in IMPLEMENTATIONS:
            runs.append(StoredRun(record, file.parent))
    return sorted(runs, key=lambda run: run.record.ended), unreadable


def comparisons(runs: list[StoredRun], asked: Collection[Place] = ()) -> list[Comparison]:
    """Every run in a table, and no two in one table that do not belong together.

    Where runs of one setup conflict, as after a change of the code, the first table has those that
    were just `asked` for, or else the newest. The others get further tables.
    """
    asked_cells = {place.cell for place in asked}
    entries = [_Entry(run, place) for run in reversed(runs) for place in run.record.places]
    entries.sort(key=lambda entry: entry.place.cell not in asked_cells)
    by_table = defaultdict(list)
    for entry in entries:
        by_table[entry.place.setup.key, entry.place.table].append(entry)

    tables = []
    for remaining in by_table.values():
        while remaining:
            shown, remaining = _those_that_fit_the_first(remaining)
            was_asked_for = shown[0].place.cell in asked_cells
            tables.append(_comparison(shown, len(remaining), was_asked_for))
    return sorted(tables, key=lambda table: (table.setup.key, str(table.table)))


def _those_that_fit_the_first(entries: list[_Entry]) -> tuple[list[_Entry], list[_Entry]]:
    """A table has one experiment for a row, one code for an implementation, and one scorer."""
    chosen: dict[tuple[str, str], str] = {}
    fitting, others = [], []
    for entry in entries:
        place, summary = entry.place, entry.run.record.summary
        needs = {("row", place.row): place.experiment, ("code", entry.impl): place.code}
        if summary:
            needs["scorer", ""] = summary.scorer.partition("-")[2]  # either library will do
        if all(chosen.get(what, value) == value for what, value in needs.items()):
            chosen |= needs
            fitting.append(entry)
        else:
            others.append(entry)
    return fitting, others


def _comparison(entries: list[_Entry], runs_elsewhere: int, was_asked_for: bool) -> Comparison:
    first = entries[0]
    table, setup = first.place.table, first.place.setup
    by_row = defaultdict(list)
    for entry in entries:
        by_row[entry.place.row].append(entry)

    built_in = {name: row for name, row in built_in_rows().items() if row.table == table}
    lines = []
    for name in dict.fromkeys([*built_in, *sorted(by_row)]):
        if name in by_row:
            lines.append(_line(by_row[name]))
        elif not model_changes(setup.changes):  # or it would not be the row that its title says
            cells = {impl: Cell() for impl in IMPLEMENTATIONS}
            lines.append(Line(name, built_in[name].title, cells))
    proposals = first.run.record.settings["task"] == "rpn"
    return Comparison(table, proposals, setup, lines, runs_elsewhere, was_asked_for)


def _line(entries: list[_Entry]) -> Line:
    place = entries[0].place
    recipe = Recipe.model_validate(entries[0].run.record.settings)
    cells = {
        impl: _cell([entry for entry in entries if entry.impl == impl], impl, recipe)
        for impl in IMPLEMENTATIONS
    }
    return Line(place.row, _title(place), cells, place.changes, place.comparable)


def _title(place: Place) -> str:
    changes = model_changes(place.changes)
    if not changes:
        return place.title
    described = listing([f"{name}={value}" for name, value in changes.items()], most=3)
    defining = _ARCHITECTURE | flattened(built_in_rows()[place.row].settings).keys()
    return (
        f"changed: {described}" if changes.keys() & defining else f"{place.title}, with {described}"
    )


def _cell(entries: list[_Entry], impl: str, recipe: Recipe) -> Cell:
    try:
        caveat = IMPLEMENTATIONS[impl].caveat(recipe)
    except UnsupportedError:
        return Cell(absence="ours only")
    runs: dict[int, StoredRun] = {}
    for entry in entries:
        if entry.run.record.summary:
            runs.setdefault(entry.run.record.seed, entry.run)  # a copy of a run counts once
    failed = sorted({entry.run.record.seed for entry in entries} - runs.keys())
    remarks = [remark for remark in (caveat, *_remarks(entries, failed)) if remark]
    return Cell(dict(sorted(runs.items())), remarks, "failed" if failed else "not run")


def _remarks(entries: list[_Entry], failed: list[int]) -> Iterator[str]:
    if failed:
        yield f"seed {listing(failed)} failed"
    resumed = {run.record.seed for run, place in entries if run.record.code != place.code}
    if resumed:
        yield f"seed {listing(sorted(resumed))} began with other code, and was taken by --resume"
