"""Train the rows of the paper's tables on each side, and set the results beside the paper's."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from repro.errors import InputError, RunError, UnsupportedError, unknown
from repro.harness.executor import Executor
from repro.harness.experiment import Experiment, Run
from repro.report.comparison import Cell, Comparison, Line
from repro.report.tables import write_tables
from repro.runs.implementations import IMPLEMENTATIONS, implementation
from repro.runs.progress import messages
from repro.runs.record import Record, read_record
from repro.settings.catalog import Catalog
from repro.settings.request import Request
lazy from repro.report.page import write_report
lazy from repro.report.plots import write_plots

TABLE_1 = ("1c", "1a", "1b", "1d", "1e", "1f")  # the pyramid first: it is what people came for
_SECONDS_BETWEEN_PLOTS = 300


class Reproduction(NamedTuple):
    comparisons: list[Comparison]
    runs: list[dict[str, Any]]  # table, row, impl, seed and scores of each run asked for
    failures: list[str]
    page: Path  # the report, which has the tables and plots beside it


def choose_rows(catalog: Catalog, names: Sequence[str], *, proposals: bool) -> list[str]:
    """Rows by name. Without its table's number, `c` means row c of Table 1, or of Tables 2 and 3."""
    valid = [
        name
        for name, row in catalog.rows.items()
        if catalog.is_rpn(name) == proposals and row.table
    ]
    if not names:
        usual = (
            TABLE_1
            if proposals
            else catalog.custom.detection_rows or catalog.base.detection_rows or []
        )
        return [
            name for name in usual if catalog.row(name).by_default or catalog.profile_name == "full"
        ]
    chosen: list[str] = []
    for name in names:
        meant = [row for row in valid if row in (name, f"1{name}", f"2{name}", f"3{name}")]
        if not meant:
            raise unknown("row", name, [row.removeprefix("1") for row in valid])
        chosen += meant
    return sorted(dict.fromkeys(chosen), key=lambda row: row not in ("1c", "2c"))


def reproduce(
    request: Request, rows: Sequence[str], impls: Sequence[str], seeds: int
) -> Reproduction:
    experiment = Experiment(request, rows)
    wanted: list[tuple[str, Run]] = []
    for row in rows:
        for seed in range(seeds):
            for impl in dict.fromkeys(impls):
                try:
                    wanted.append((row, experiment.run(row, impl, seed)))
                except UnsupportedError as error:
                    messages.print(f"Row {row} is ours only. {error}")
    if not wanted:
        raise InputError("There is nothing to run.")

    with Executor(experiment) as executor:
        executor.announce([run for _, run in wanted])
        compare = partial(_compare, executor, asked=rows, seeds=seeds)
        failures = _complete_all(executor, wanted, compare)
        tables = {
            table: compare(table) for table in dict.fromkeys(map(experiment.catalog.table_of, rows))
        }
    results = [
        _result(tables[experiment.catalog.table_of(row)], row, run, record)
        for row, run in wanted
        if (record := run.finished())
    ]
    comparisons = list(tables.values())
    return Reproduction(
        comparisons, results, failures, _write_everything(comparisons, experiment.out)
    )


def _complete_all(
    executor: Executor,
    wanted: Sequence[tuple[str, Run]],
    compare: Callable[[int | str], Comparison],
) -> list[str]:
    """Keeps the tables and plots up to date on the way, and returns the failures."""
    experiment, failures, plotted = executor.experiment, [], time.monotonic()
    for row, run in wanted:
        is_new = not run.finished()
        try:
            executor.complete(run)
        except RunError as error:  # one diverging row should not cost the others
            messages.print(f"Failed: {error}")
            failures.append(str(error))
        if is_new and run is not wanted[-1][1]:
            write_tables(so_far := compare(experiment.catalog.table_of(row)), experiment.out)
            if time.monotonic() - plotted > _SECONDS_BETWEEN_PLOTS:
                write_plots(so_far, experiment.out)
                plotted = time.monotonic()
    return failures


def _result(comparison: Comparison, row: str, run: Run, record: Record) -> dict[str, Any]:
    assert record.summary is not None
    identity = {
        "table": comparison.table,
        "row": comparison.short(row),
        "impl": record.impl,
        "seed": record.seed,
    }
    scores = {metric: record.summary.scores[metric] for metric in comparison.metrics}
    return identity | scores | {"data": record.context.data, "run": str(run.folder)}


def _compare(executor: Executor, table: int | str, asked: Sequence[str], seeds: int) -> Comparison:
    """The whole table, with whatever this or an earlier command has finished under the same settings."""
    catalog = executor.experiment.catalog
    names = [name for name in catalog.rows if catalog.table_of(name) == table]
    lines = [
        Line(
            name,
            catalog.row(name).title,
            {impl: _cell(executor, name, impl, name in asked, seeds) for impl in IMPLEMENTATIONS},
        )
        for name in names
    ]
    return Comparison(table, catalog.is_rpn(names[0]), executor.experiment.context, lines)


def _cell(executor: Executor, row: str, impl: str, asked: bool, seeds: int) -> Cell:
    experiment = executor.experiment
    try:
        cell = Cell(caveat=implementation(impl).caveat(experiment.catalog.recipe(row)))
        # Naming a run needs its ImageNet weights, and a row that was never started is not worth a download.
        started = any(
            experiment.out.glob(f"runs/{experiment.catalog.row(row).same_as or row}-{impl}-*")
        )
        runs = [experiment.run(row, impl, seed) for seed in range(seeds)] if started else []
    except UnsupportedError:
        return Cell(absence="ours only")
    except InputError:
        if asked:
            raise
        return Cell()  # the user's settings need not suit the rows that they left out
    cell.runs = {
        run.job.seed: (executor.complete(run), run.folder) for run in runs if run.finished()
    }
    cell.note_failures(
        [run.job.seed for run in runs if run.job.seed not in cell.runs and read_record(run.folder)]
    )
    return cell


def _write_everything(comparisons: Sequence[Comparison], folder: Path) -> Path:

    for comparison in comparisons:
        write_tables(comparison, folder)
    return write_report(
        folder, plotted={one.contents: write_plots(one, folder) for one in comparisons}
    )
