"""Comparisons from whatever runs lie in a folder, whichever commands and machines made them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from repro.errors import UnsupportedError
from repro.files import digest
from repro.report.comparison import Cell, Comparison, Line
from repro.runs.implementations import IMPLEMENTATIONS
from repro.runs.job import RECORD
from repro.runs.record import Record, read_record
from repro.settings.catalog import Row, built_in_rows
from repro.settings.recipe import Recipe

Stored = tuple[Record, Path]


def stored_runs(folder: Path) -> list[Stored]:
    """The training runs, oldest first."""
    records = [
        (record, file.parent)
        for file in sorted(folder.rglob(RECORD))
        if (record := read_record(file.parent))
    ]
    wanted = [one for one in records if one[0].action == "train" and one[0].impl in IMPLEMENTATIONS]
    return sorted(wanted, key=lambda one: one[0].ended)


def comparisons(runs: list[Stored]) -> dict[str, list[Comparison]]:
    """The tables of each set-up, by a short name for it. Only runs of one set-up share a table."""
    by_setup = defaultdict(list)
    for record, folder in runs:
        setup = record.context.model_dump(exclude={"data", "departures"}) | {
            "device": record.context.device[:3]
        }
        by_setup[digest(setup)[:6]].append((record, folder))
    return {name: tables for name, own in by_setup.items() if (tables := list(_tables(own)))}


def _tables(runs: list[Stored]) -> Iterator[Comparison]:
    rows = dict(built_in_rows())
    for record, _ in runs:
        if record.table is not None or record.row not in rows:
            rows[record.row] = Row(table=record.table or record.row, title=record.title)
    for table in dict.fromkeys(row.table for row in rows.values() if row.table):
        own = {
            name: [one for one in runs if one[0].row == (row.same_as or name)]
            for name, row in rows.items()
            if row.table == table
        }
        if some := [record for stored in own.values() for record, _ in stored]:
            lines = [
                Line(
                    name, rows[name].title, {impl: _cell(stored, impl) for impl in IMPLEMENTATIONS}
                )
                for name, stored in own.items()
            ]
            yield Comparison(table, some[0].settings["task"] == "rpn", some[-1].context, lines)


def _cell(of_row: list[Stored], impl: str) -> Cell:
    """The newest run decides which version of the code and settings is shown."""
    try:
        cell = Cell(
            caveat=IMPLEMENTATIONS[impl].caveat(Recipe(**of_row[-1][0].settings)) if of_row else ""
        )
    except UnsupportedError:
        return Cell(absence="ours only")
    own = [one for one in of_row if one[0].impl == impl]
    current = [
        one
        for one in own
        if (one[0].code, one[0].settings) == (own[-1][0].code, own[-1][0].settings)
    ]
    cell.runs = dict(sorted({one[0].seed: one for one in current if one[0].summary}.items()))
    cell.note_failures(sorted({record.seed for record, _ in current} - cell.runs.keys()))
    if older := len(own) - len(current):
        cell.remark(f"{older} older, of other code or settings, not shown")
    return cell
