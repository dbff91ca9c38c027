"""Train rows of the paper's tables in each implementation, and set them beside the paper's."""

import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from repro.backend.spec import RunSpec
from repro.errors import InputError, UnsupportedError, unknown
from repro.report import gather
from repro.report.comparison import Comparison
from repro.report.tables import write_tables
from repro.runs import cluster, slurm
from repro.runs.executor import Executor, finished_record
from repro.runs.implementations import OURS
from repro.runs.planner import Planner
from repro.runs.progress import messages
from repro.runs.record import Place
from repro.settings.catalog import Catalog, built_in_rows
from repro.settings.request import Request
lazy from repro.harness.costs import record_costs
lazy from repro.report.page import write_report
lazy from repro.report.plots import write_plots

TABLE_1 = ("1c", "1a", "1b", "1d", "1e", "1f")  # the pyramid first: it is what people came for
_SECONDS_BETWEEN_PLOTS = 300


class Reproduction(NamedTuple):
    comparisons: list[Comparison]
    runs: list[dict[str, Any]]  # table, row, impl, seed and scores of each run asked for
    failures: list[str]
    page: Path  # the report, which has the tables and plots beside it


class _Wanted(NamedTuple):
    spec: RunSpec
    place: Place


class Study(NamedTuple):
    """What was asked for, and the runs that answer it."""

    planner: Planner
    rows: Sequence[str]
    impls: Sequence[str]
    seeds: int
    wanted: list[_Wanted]

    @property
    def specs(self) -> list[RunSpec]:
        return [run.spec for run in self.wanted]

    @property
    def is_finished(self) -> bool:
        return all(map(finished_record, self.specs))


def choose_rows(catalog: Catalog, names: Sequence[str], *, proposals: bool) -> list[str]:
    """Rows by name. Without its table's number, `c` is row c of Table 1, or of Tables 2 and 3."""
    if not names:
        detection_rows = catalog.custom.detection_rows or catalog.base.detection_rows or []
        usual = TABLE_1 if proposals else detection_rows
        is_full = catalog.profile_name == "full"
        chosen = [name for name in usual if catalog.row(name).by_default or is_full]
        return _with_rivals(catalog, chosen)

    valid = [name for name, row in catalog.rows.items() if row.table or name not in built_in_rows()]
    valid = [name for name in valid if catalog.is_rpn(name) == proposals]
    chosen = []
    for name in names:
        meant = [row for row in valid if row in (name, f"1{name}", f"2{name}", f"3{name}")]
        if not meant:
            raise unknown("row", name, [row.removeprefix("1") for row in valid])
        chosen += meant
    return sorted(_with_rivals(catalog, chosen), key=lambda row: row not in ("1c", "2c"))


def _with_rivals(catalog: Catalog, names: Sequence[str]) -> list[str]:
    """Each row once, after the row that it is set against."""
    rows = []
    for name in names:
        if rival := catalog.row(name).against:
            rows += _with_rivals(catalog, [rival])
        rows.append(name)
    return list(dict.fromkeys(rows))


def reproduce(
    request: Request, rows: Sequence[str], impls: Sequence[str], seeds: int
) -> Reproduction:
    return carry_out(plan(request, rows, impls, seeds))


def plan(request: Request, rows: Sequence[str], impls: Sequence[str], seeds: int) -> Study:
    planner = _planner_for_slurm(request, rows) if request.slurm else Planner(request, rows)
    wanted = []
    for row, seed, impl in product(rows, range(seeds), dict.fromkeys(impls)):
        try:
            spec = planner.row_spec(row, impl, seed)
        except UnsupportedError as error:
            if seed == 0:
                messages.print(f"Row {row} is ours only. {error}")
            continue
        wanted += [_Wanted(spec, place) for place in planner.places(spec) if place.row == row]
    if not wanted:
        raise InputError("There is nothing to run.")
    return Study(planner, rows, impls, seeds, wanted)


def carry_out(study: Study) -> Reproduction:
    """On this machine."""
    with Executor(study.planner) as executor:
        executor.announce(study.specs)
        executor.score_earlier_runs_again()
        failures = _complete_all(executor, study.wanted)
    _measure_costs(study)
    return write_results(study)._replace(failures=failures)


def write_results(study: Study) -> Reproduction:
    """The tables, plots and report of the runs that have finished."""
    out, wanted = study.planner.out, study.wanted
    tables = _tables(out, wanted)
    plotted = {}
    for table in tables.values():
        write_tables(table, out)
        plotted[table.contents] = write_plots(table, out)
    results = [_result(run, tables[run.place.table]) for run in wanted if finished_record(run.spec)]
    return Reproduction(list(tables.values()), results, [], write_report(out, plotted))


def _measure_costs(study: Study) -> None:
    """Of each row that is set against another, and of that one. Our first seed stands for all."""
    catalog = study.planner.catalog
    rivals = {row: rival for row in study.rows if (rival := catalog.row(row).against)}
    of_rows = [run.spec for run in study.wanted if run.place.row in (*rivals, *rivals.values())]
    specs = [spec for spec in of_rows if (spec.impl, spec.seed) == (OURS, 0)]
    records = {spec.folder: finished_record(spec) for spec in specs}
    lacks_cost = any(record and not record.cost for record in records.values())
    if lacks_cost and not study.planner.request.slurm:  # a login node is not the runs' machine
        record_costs([spec for spec in specs if records[spec.folder]], study.planner.dataset.val)


def _planner_for_slurm(request: Request, rows: Sequence[str]) -> Planner:
    """The runs get the devices of the partition, which a login node need not have."""
    if request.jobs > 1 or cluster.size() > 1:
        raise InputError("Slurm decides what runs when, so leave out --jobs and torchrun.")
    if request.device not in ("auto", "cpu", "cuda"):
        raise InputError(f"With --slurm, --device is auto, cpu or cuda, not {request.device!r}.")
    has_gpus = slurm.has_gpus(slurm.job_settings(request))
    uses_gpus = request.device == "cuda" or (request.device == "auto" and has_gpus)
    return Planner(request, rows, "cuda" if uses_gpus else "cpu")


def _complete_all(executor: Executor, wanted: Sequence[_Wanted]) -> list[str]:
    """Keeps the tables and plots up to date on the way, and returns the failures."""
    out = executor.planner.out
    last_plotted = time.monotonic()

    def update_tables(ended: RunSpec) -> None:
        nonlocal last_plotted
        its_tables = {run.place.table for run in wanted if run.spec.folder == ended.folder}
        if not its_tables or all(finished_record(run.spec) for run in wanted):
            return
        plots_are_due = time.monotonic() - last_plotted > _SECONDS_BETWEEN_PLOTS
        for name, so_far in _tables(out, wanted).items():
            if name in its_tables:
                write_tables(so_far, out)
                if plots_are_due:
                    write_plots(so_far, out)
                    last_plotted = time.monotonic()

    return executor.complete_all([run.spec for run in wanted], update_tables)


def _tables(out: Path, wanted: Sequence[_Wanted]) -> dict[int | str, Comparison]:
    """Those that were asked for, with whatever earlier commands have added to them."""
    asked = [run.place for run in wanted]
    runs, _ = gather.stored_runs(out)
    return {table.table: table for table in gather.comparisons(runs, asked) if table.was_asked_for}


def _result(run: _Wanted, table: Comparison) -> dict[str, Any]:
    record = finished_record(run.spec)
    assert record is not None
    assert record.summary is not None
    return {
        "table": table.table,
        "row": table.short(run.place.row),
        "impl": record.impl,
        "seed": record.seed,
        **{metric: record.summary.scores[metric] for metric in table.metrics},
        "data": run.place.setup.data,
        "run": str(run.spec.folder),
    }
