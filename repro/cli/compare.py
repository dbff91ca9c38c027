"""Commands that set implementations beside each other."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from repro.cli.flags import Json, Rows, comma_list, print_json, with_options

if TYPE_CHECKING:
    from repro.harness.options import Options

app = typer.Typer()


@app.command()
@with_options()
def reproduce(
    options: "Options",
    what: Annotated[Literal["rpn", "detection"], typer.Argument(help="rpn: Table 1. detection: Tables 2, 3 and 5.")],
    rows: Rows = "",
    impl: Annotated[str, typer.Option(help="The implementations to run.")] = "repro,mmdet",
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each row on each side.")] = 1,
    as_json: Json = False,
) -> None:
    """The paper's tables: ours beside MMDetection beside the published numbers."""
    from repro.harness import reproduce as harness
    from repro.report.tables import for_terminal

    chosen = harness.choose_rows(options.catalog(), comma_list(rows), proposals=what == "rpn")
    result = harness.reproduce(options, chosen, comma_list(impl), seeds)
    if as_json:
        print_json(result.runs)
    else:
        for comparison in result.comparisons:
            for_terminal(comparison).show()
    if result.failures or any(comparison.falls_short() for comparison in result.comparisons):
        raise typer.Exit(1)


@app.command()
@with_options("precision", "out", "scorer", "checkpoint_seconds", "resume", profile="demo")
def parity(options: "Options", rows: Rows = "1c,2c,joint", as_json: Json = False) -> None:
    """Compare both implementations stage by stage, and name the first that differs. --rows all takes every row."""
    from repro.harness import parity as harness
    from repro.report.grid import Grid

    results = harness.check_parity(options, harness.choose_rows(options.catalog(), comma_list(rows)))
    if as_json:
        print_json(
            [
                {
                    "row": result.row,
                    "skipped": result.skipped or None,
                    "first_difference": result.first_failure and result.first_failure.stage,
                    "stages": {one.stage: one.size if math.isfinite(one.size) else None for one in result.differences},
                }
                for result in results
            ]
        )
    else:
        for result in results:
            lines = [
                [one.stage, f"{one.size:.1e}", "" if one.passed else f"DIFFERS ({one.part})"]
                for one in result.differences
            ]
            Grid(f"Row {result.row}", ["stage", "difference", ""], [lines], [result.verdict], range(1, 2)).show()
    if any(result.first_failure for result in results):
        raise typer.Exit(1)


@app.command()
@with_options("scorer", "checkpoint_seconds", "resume", profile="full")
def throughput(
    options: "Options",
    task: Annotated[Literal["rpn", "fast", "faster"], typer.Option(help="The model to time.")] = "rpn",
    shape: Annotated[str | None, typer.Option(help="HxW: time images of this size only.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Images per step.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps in each repeat.")] = 3,
    repeats: Annotated[int, typer.Option(min=1, help="The implementations take turns this often.")] = 3,
    impl: Annotated[str, typer.Option(help="The implementations to time.")] = "repro,mmdet-stock,mmdet-tuned",
    as_json: Json = False,
) -> None:
    """Training speed of each implementation, from one interleaved run."""
    from repro.harness import throughput as harness

    result = harness.measure(options, harness.Workload(task, shape, batch, steps, repeats), comma_list(impl))
    if as_json:
        print_json(result.as_json())
    else:
        result.as_grid().show()
