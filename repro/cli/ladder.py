"""The command that runs a table at growing budgets."""

from typing import Annotated, Literal

import typer

from repro.cli import flags
from repro.cli.flags import Rows, comma_list, with_flags
from repro.settings.request import Request
lazy from repro.harness.ladder import climb
lazy from repro.harness.reproduce import choose_rows
lazy from repro.report.ladder import write_ladder
lazy from repro.report.page import write_report

app = typer.Typer()


@app.command()
@with_flags(*flags.ALL, *flags.MANY_RUNS)
def ladder(
    request: Request,
    what: Annotated[
        Literal["rpn", "detection"],
        typer.Argument(help="rpn: Table 1. detection: Tables 2, 3 and 5."),
    ],
    steps: Annotated[
        str,
        typer.Option(help="Of each rung. [default: a quarter of the profile's, all, four times]"),
    ] = "",
    rows: Rows = "",
    impl: Annotated[
        str, typer.Option(help="The first runs everything, and the others --baseline-rows.")
    ] = "repro,mmdet",
    baseline_rows: Annotated[
        str, typer.Option(help="Rows that the other implementations run, on the lowest rung.")
    ] = "c",
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each row and rung.")] = 3,
) -> None:
    """A table at growing budgets: how each of the paper's claims moves with more training."""
    catalog, proposals = request.catalog(), what == "rpn"
    chosen = choose_rows(catalog, comma_list(rows), proposals=proposals)
    of_baseline = comma_list(baseline_rows)
    if of_baseline:
        named = choose_rows(catalog, of_baseline, proposals=proposals)
        of_baseline = [row for row in named if row in chosen]
    result = climb(request, chosen, comma_list(steps), comma_list(impl), of_baseline, seeds)
    for rungs in result.rungs.values():
        write_ladder(rungs, result.out).show()
    print(f"\nThe report, with the ladder beside it: {write_report(result.out)}")
    if result.failures:
        raise typer.Exit(1)
