"""The regression gate's commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from repro.cli import flags
from repro.cli.flags import Json, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import GateRules, Request
lazy from repro.files import RESOURCES
lazy from repro.harness.gate import commands, reference
lazy from repro.report.breakdown_files import PAGE
lazy from repro.report.gate import EXIT_STATUS
lazy from repro.runs.progress import messages

app = typer.Typer(help="Did my change cost AP or AR?", no_args_is_help=True)

Truth = Annotated[Path | None, typer.Option(help="With --results: a COCO annotation file.")]
Results = Annotated[
    Path | None, typer.Option(help="Gate anyone's COCO result file, instead of training.")
]


@app.command()
@with_flags(*flags.DATA, *flags.SETTINGS, *flags.MACHINE, "trust_code")
def record(
    request: Request,
    file: Annotated[
        Path, typer.Argument(help="The JSON file to write. Weights and boxes go beside it.")
    ],
    task: Annotated[
        Literal["rpn", "faster"] | None,
        typer.Option(
            help="Proposals alone, or a detector. [default: faster, or that of --weights]"
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=0, max=1000, help="Short runs; 0 for fixed weights only.")
    ] = 5,
    weights: Annotated[
        Path | None, typer.Option(help="The fixed weights. [default: train some]")
    ] = None,
    impl: flags.Impl = "repro",
    truth: Truth = None,
    results: Results = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing reference.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Store a reference. The profile is `gate` unless given, or `small` with --data."""

    reference.refuse_overwriting(file, overwrite)
    if seeds == 1:
        raise InputError("One seed says nothing about noise: --seeds is 0, or 2 and more.")
    files = _both(truth, results)
    if files and weights:
        raise InputError("A reference is of --weights or of --results, not of both.")
    if files:
        recorded = commands.record_results(file, *files, task or "faster")
    else:
        recorded = commands.record_model(file, request, task, impl, seeds, weights)
    if as_json:
        print_json(recorded.model_dump(mode="json"))
    else:
        scores = {**recorded.fixed.rpn, **recorded.fixed.detector}
        shown = ", ".join(
            f"{name} {scores[name]:.2f}" for name in ("AP", "AR1000") if name in scores
        )
        print(f"Recorded {file}: {shown} on {recorded.data}.")
        print(f"Keep the files named {file.stem}.* together.")


@app.command()
@with_flags(*flags.DATA, *flags.SETTINGS, *flags.MACHINE, "out", recipe=None, precision=None)
def check(
    request: Request,
    rules: GateRules,
    file: Annotated[
        Path | None,
        typer.Argument(help="The reference. [default: the project's own, or none with --against]"),
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="A git revision of this code, to measure now as well.")
    ] = None,
    task: Annotated[
        Literal["rpn", "faster"] | None, typer.Option(help="[default: the reference's]")
    ] = None,
    truth: Truth = None,
    results: Results = None,
    as_json: Json = False,
) -> None:
    """Exits 0 for pass, 1 for fail and 3 for inconclusive.

    Flags that are not given are the reference's.
    """

    out = request.out or Path("outputs/gate")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out is a folder, and {out} is a file.")
    projects_reference = RESOURCES / "results/gate/faster.json"
    if not (file or against or truth) and projects_reference.exists():
        file = projects_reference
    files = _both(truth, results)
    if files and file and not against:
        outcome = commands.check_results(file, *files, request.val_images, rules)
    elif not files and (file or against):
        outcome = commands.check_model(file, request, task, against, rules)
    else:
        raise InputError(
            "Give a reference FILE or --against GIT_REF. Result files need FILE and take no "
            "--against."
        )
    outcome.save(out)
    page = f", with {PAGE}" if outcome.breakdown else ""
    messages.print(f"gate.md and junit.xml are in {out}{page}")
    if as_json:
        print_json(outcome.as_json())
    else:
        for table in outcome.tables():
            table.show()
    raise typer.Exit(EXIT_STATUS[outcome.verdict])


def _both(truth: Path | None, results: Path | None) -> tuple[Path, Path] | None:
    if bool(truth) != bool(results):
        raise InputError("--truth and --results go together.")
    return (truth, results) if truth and results else None
