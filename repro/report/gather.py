"""From stored runs to tables. This is the only place that builds a table of runs."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from repro.backend.run_files import RECORD
from repro.errors import InputError, UnsupportedError, listing
from repro.report.comparison import Cell, Comparison, Line, StoredRun
from repro.runs.implementations import IMPLEMENTATIONS, implementation
from repro.runs.record import Place, read_record
from repro.settings.catalog import built_in_rows
from repro.settings.changes import differences, flattened, model_changes
from repro.settings.recipe import Recipe

# With other values for these a row is another architecture, and its title would mislead.
_ARCHITECTURE = {
    "task",
    "pyramid.enabled",
    "pyramid.lateral",
    "pyramid.top_down",
    "pyramid.module",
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
        if record and record.action == "train" and _is_scored(record.impl):
            runs.append(StoredRun(record, file.parent))
    return sorted(runs, key=lambda run: run.record.ended), unreadable


def _is_scored(impl: str) -> bool:
    """Whether it is built in, or is a user's FILE.py:Class."""
    return impl in IMPLEMENTATIONS or ":" in impl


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
        needs[f"overrides of {entry.impl}", place.row] = place.overrides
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

    named = {impl for entry in entries for impl in (entry.impl, *entry.place.absences)}
    impls = [impl for impl in IMPLEMENTATIONS if impl in named]
    impls += sorted(named - set(impls))

    built_in = {name: row for name, row in built_in_rows().items() if row.table == table}
    lines = []
    for name in dict.fromkeys([*built_in, *sorted(by_row)]):
        if name in by_row:
            lines.append(_line(by_row[name], impls))
        elif not model_changes(setup.changes):  # or it would not be the row that its title says
            cells = {impl: Cell() for impl in impls}
            lines.append(Line(name, built_in[name].title, cells))
    proposals = first.run.record.settings["task"] == "rpn"
    return Comparison(table, proposals, setup, lines, runs_elsewhere, was_asked_for)


def _line(entries: list[_Entry], impls: list[str]) -> Line:
    place = entries[0].place
    cells = {
        impl: _cell([entry for entry in entries if entry.impl == impl], place.absences.get(impl))
        for impl in impls
    }
    title, is_intact = _title(place), _has_papers_architecture(place)
    return Line(
        place.row,
        title,
        cells,
        place.changes,
        place.comparable,
        plain_title=place.title if is_intact else title,
        has_papers_architecture=is_intact,
        against=place.against,
    )


def _title(place: Place) -> str:
    changes = model_changes(place.changes)
    if not changes:
        return place.title
    described = listing([f"{name}={value}" for name, value in changes.items()], most=3)
    return f"changed: {described}" if _is_redefined(place) else f"{place.title}, with {described}"


def _is_redefined(place: Place) -> bool:
    """Whether a setting was changed that makes a built-in row what it is."""
    changed = model_changes(place.changes).keys()
    if not changed:
        return False
    defining = _ARCHITECTURE | flattened(built_in_rows()[place.row].settings).keys()
    return bool(changed & defining)


def _has_papers_architecture(place: Place) -> bool:
    """Changes that all rows share leave their comparison standing, as does a row's own training."""
    of_this_row = differences(model_changes(place.changes), place.setup.changes)
    return not _is_redefined(place) and all(name.startswith("train.") for name in of_this_row)


def _cell(entries: list[_Entry], why_absent: str | None) -> Cell:
    """`entries` are those of one implementation."""
    if not entries and why_absent:
        return Cell(remarks=[why_absent], absence="ours only")
    if not entries:
        return Cell()
    runs: dict[int, StoredRun] = {}
    for entry in entries:
        if entry.run.record.summary:
            runs.setdefault(entry.run.record.seed, entry.run)  # a copy of a run counts once
    failed = sorted({entry.run.record.seed for entry in entries} - runs.keys())
    remarks = [remark for remark in (_caveat(entries[0]), *_remarks(entries, failed)) if remark]
    return Cell(dict(sorted(runs.items())), remarks, "failed", entries[0].place.code)


def _caveat(entry: _Entry) -> str:
    recipe = Recipe.model_validate(entry.run.record.settings)
    try:
        return implementation(entry.impl).caveat(recipe)
    except UnsupportedError:  # an earlier version ran it
        return ""


def _remarks(entries: list[_Entry], failed: list[int]) -> Iterator[str]:
    if failed:
        yield f"seed {listing(failed)} failed"
    resumed = {run.record.seed for run, place in entries if run.record.code != place.code}
    if resumed:
        yield f"seed {listing(sorted(resumed))} began with other code, and was taken by --resume"
