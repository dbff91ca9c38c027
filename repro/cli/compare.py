"""The difference between two runs, models or result files."""

from pathlib import Path
from typing import Annotated

import typer

from repro.cli import flags
from repro.cli.flags import Json, comma_list, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import Request
lazy from repro.harness import compare as harness
lazy from repro.report.breakdown_files import PAGE, write_breakdown
lazy from repro.runs.progress import messages

app = typer.Typer()
_MOST_BORDERS = 20
_BORDER_LIMIT = 100_000


@app.command()
@with_flags(*flags.DATA, "precision", "device", "nproc", "out", "trust_code")
def compare(
    request: Request,
    a: Annotated[Path, typer.Argument(help="A run's folder, a model or a COCO result file.")],
    b: Annotated[Path, typer.Argument(help="Another. Differences are B less A.")],
    truth: Annotated[Path | None, typer.Option(help="For result files: the annotations.")] = None,
    proposals: Annotated[
        bool, typer.Option("--proposals", help="AR, ignoring classes, instead of AP.")
    ] = False,
    sizes: Annotated[str, typer.Option(help="The borders of the size bins, in pixels.")] = "32,96",
    proposer: Annotated[
        list[Path] | None, typer.Option(help="For a Fast R-CNN: its RPN. Twice for A's and B's.")
    ] = None,
    impl: flags.Impl = "repro",
    as_json: Json = False,
) -> None:
    """The difference in AP or AR with its interval, by class, size and type of error."""

    out = request.out or Path("outputs/compare")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out is a folder, and {out} is a file.")
    report = harness.compare(
        request,
        (a, b),
        truth=truth,
        proposals=proposals,
        sizes=_borders(sizes),
        proposers=proposer or [],
        impl=impl,
    )
    write_breakdown(report, out)
    if as_json:
        print_json(report.as_json())
    else:
        for table in report.tables():
            table.show()
        print(f"\n{report.answer()}")
    messages.print(f"{PAGE}, CSV files and pictures are in {out}")


def _borders(text: str) -> list[float]:
    wrong = InputError(
        f"--sizes takes 1 to {_MOST_BORDERS} numbers of pixels above 0 and below {_BORDER_LIMIT}, "
        f"such as 16,32,64, not {text!r}."
    )
    try:
        borders = sorted({float(border) for border in comma_list(text)})
    except ValueError:
        raise wrong from None
    in_range = all(0 < border < _BORDER_LIMIT for border in borders)
    if not (in_range and 1 <= len(borders) <= _MOST_BORDERS):
        raise wrong
    return borders
