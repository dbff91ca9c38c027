"""Commands that set implementations beside each other."""

import sys
from pathlib import Path
from typing import Annotated, Literal
lazy import shlex

import typer

from repro.cli import flags
from repro.cli.flags import Json, Rows, comma_list, conclude, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import Request, Workload
lazy from repro.harness import dry_run, on_slurm
lazy from repro.harness import parity as parity_harness
lazy from repro.harness import reproduce as reproduce_harness
lazy from repro.harness import status as status_harness
lazy from repro.harness import throughput as throughput_harness
lazy from repro.report.page import write_report
lazy from repro.report.tables import for_terminal

app = typer.Typer()


@app.command()
@with_flags(*flags.ALL, *flags.MANY_RUNS, *flags.DRY_RUN_AND_SLURM)
def reproduce(
    request: Request,
    what: Annotated[
        Literal["rpn", "detection"],
        typer.Argument(help="rpn: Table 1. detection: Tables 2, 3 and 5."),
    ],
    rows: Rows = "",
    impl: Annotated[
        str, typer.Option(help="Of repro, mmdet and your own FILE.py:Class.")
    ] = "repro,mmdet",
    seeds: Annotated[
        int, typer.Option(min=1, max=1000, help="Runs of each row in each implementation.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """The paper's tables: ours beside MMDetection beside the published numbers."""

    if not request.slurm and (strays := request.typed & set(flags.SLURM_JOBS)):
        raise InputError(f"--{min(strays).replace('_', '-')} needs --slurm.")
    chosen = reproduce_harness.choose_rows(
        request.catalog(), comma_list(rows), proposals=what == "rpn"
    )
    study = reproduce_harness.plan(request, chosen, comma_list(impl), seeds)
    if request.dry_run:
        preview = dry_run.preview(study)
        print_json(preview.runs) if as_json else preview.table.show()
    elif request.slurm and not study.is_finished:
        _show_jobs(on_slurm.submit(study), study.planner.out, as_json)
    else:
        _show_tables(reproduce_harness.carry_out(study), as_json)


def _show_jobs(jobs: list[on_slurm.Job], out: Path, as_json: bool) -> None:
    if as_json:
        return print_json([job._asdict() for job in jobs])
    for job in jobs:
        work = Path(job.run).name if job.run else "the tables, once the others have ended"
        print(f"{'Submitted' if job.is_new else 'Already queued:'} job {job.id} for {work}")
    print(f"To follow them: fpn-repro status {shlex.quote(str(out))}")


def _show_tables(result: reproduce_harness.Reproduction, as_json: bool) -> None:
    if as_json:
        print_json(result.runs)
    else:
        for comparison in result.comparisons:
            for_terminal(comparison).show()
    print(
        f"\nThe report, with tables and plots beside it: {result.page}",
        file=sys.stderr if as_json else None,
    )
    if result.failures or any(comparison.falls_short() for comparison in result.comparisons):
        raise typer.Exit(1)


@app.command()
@with_flags(*flags.DATA, *flags.SETTINGS, "device", "out", profile="tiny")
def parity(request: Request, rows: Rows = "1c,2c,joint", as_json: Json = False) -> None:
    """Name the first stage at which the implementations differ. --rows all takes every row."""

    finding = parity_harness.report(
        request, parity_harness.choose_rows(request.catalog(), comma_list(rows))
    )
    conclude(finding, as_json)


@app.command()
@with_flags(*flags.DATA, *flags.SETTINGS, *flags.MACHINE, "out", profile="full")
def throughput(
    request: Request,
    workload: Workload,
    impl: Annotated[
        str,
        typer.Option(
            help="Of repro, mmdet-stock, mmdet-tuned, mmdet-compiled-ops, torchvision and "
            "FILE.py:Class."
        ),
    ] = "",
    as_json: Json = False,
) -> None:
    """Each implementation's speed in one interleaved run, and the hours for the schedule."""

    conclude(throughput_harness.measure(request, workload, comma_list(impl)), as_json)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(help="Searched, with its subfolders, for runs.")],
    as_json: Json = False,
) -> None:
    """Each run's state, step, speed, time left and latest score."""

    answer = status_harness.status(folder)
    print_json(answer.runs) if as_json else answer.table.show()
    for problem in answer.problems:
        print(problem, file=sys.stderr)


@app.command()
def report(
    folder: Annotated[
        Path, typer.Argument(help="Searched, with its subfolders, for runs and findings.")
    ],
    as_json: Json = False,
) -> None:
    """One HTML page from stored runs alone. Tables and plots go to DIR/report."""

    page = write_report(folder).resolve()
    print_json({"report": str(page)}) if as_json else print(page)
