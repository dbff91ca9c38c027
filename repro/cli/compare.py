"""Commands that set implementations beside each other."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from repro.cli.flags import OF_KEPT_RUNS, Json, Rows, comma_list, conclude, print_json, with_options
lazy from repro.harness import parity as parity_harness
lazy from repro.harness import reproduce as reproduce_harness
lazy from repro.harness import throughput as throughput_harness
lazy from repro.harness.options import Options
lazy from repro.harness.race import Workload
lazy from repro.report.page import write_report
lazy from repro.report.tables import for_terminal

app = typer.Typer()


@app.command()
@with_options()
def reproduce(
    options: Options,
    what: Annotated[Literal["rpn", "detection"], typer.Argument(help="rpn: Table 1. detection: Tables 2, 3 and 5.")],
    rows: Rows = "",
    impl: Annotated[str, typer.Option(help="The implementations to run.")] = "repro,mmdet",
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each row on each side.")] = 1,
    as_json: Json = False,
) -> None:
    """The paper's tables: ours beside MMDetection beside the published numbers."""

    chosen = reproduce_harness.choose_rows(options.catalog(), comma_list(rows), proposals=what == "rpn")
    result = reproduce_harness.reproduce(options, chosen, comma_list(impl), seeds)
    if as_json:
        print_json(result.runs)
    else:
        for comparison in result.comparisons:
            for_terminal(comparison).show()
    print(f"\nThe report, with tables and plots beside it: {result.page}", file=sys.stderr if as_json else None)
    if result.failures or any(comparison.falls_short() for comparison in result.comparisons):
        raise typer.Exit(1)


@app.command()
@with_options("precision", "nproc", "compile", "scorer", *OF_KEPT_RUNS, profile="demo")
def parity(options: Options, rows: Rows = "1c,2c,joint", as_json: Json = False) -> None:
    """Compare both implementations stage by stage, and name the first that differs. --rows all takes every row."""

    finding = parity_harness.report(options, parity_harness.choose_rows(options.catalog(), comma_list(rows)))
    conclude(finding, as_json)


@app.command()
@with_options("scorer", *OF_KEPT_RUNS, profile="full")
def throughput(
    options: Options,
    task: Annotated[Literal["rpn", "fast", "faster"], typer.Option(help="The model to time.")] = "rpn",
    inference: Annotated[bool, typer.Option("--inference", help="Time prediction, one image at a time.")] = False,
    shape: Annotated[str | None, typer.Option(help="HxW: time generated images of this size only.")] = None,
    objects: Annotated[int | None, typer.Option(min=1, max=10_000, help="In each image of --shape.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Images per step. [default: 2 for each rank]")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Timed in each repeat. [default: 3; 100 on a GPU]")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="The implementations take turns this often.")] = 3,
    weights: Annotated[Path | None, typer.Option(help="Time this trained model's weights.")] = None,
    impl: Annotated[
        str, typer.Option(help="Of repro, mmdet-stock, mmdet-tuned, mmdet-compiled-ops and torchvision.")
    ] = "",
    as_json: Json = False,
) -> None:
    """The speed of each implementation from one interleaved run, and the hours that the schedule would take."""

    workload = Workload(task, inference, shape, objects, batch, steps, repeats, weights)
    conclude(throughput_harness.measure(options, workload, comma_list(impl)), as_json)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="Searched, with its subfolders, for runs and findings.")],
    as_json: Json = False,
) -> None:
    """One HTML page from stored runs alone, with no training and no network. Tables and plots go to DIR/report."""

    page = write_report(folder).resolve()
    print_json({"report": str(page)}) if as_json else print(page)
