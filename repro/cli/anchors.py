"""Commands about anchor sets."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from repro.cli import flags
from repro.cli.flags import Json, comma_list, conclude, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import Request
lazy from repro.harness import anchors

app = typer.Typer(help="Which anchors cover my objects?", no_args_is_help=True)

Annotations = Annotated[
    Path | None, typer.Option(help="One annotation file, instead of --data. No image is needed.")
]
Plots = Annotated[bool, typer.Option(help="Draw the plots.")]
_SETTINGS = ("recipe", "profile", "overrides")  # these commands choose the anchors themselves


@app.command()
@with_flags(*_SETTINGS, "out", profile="full")
def show(
    request: Request,
    name: Annotated[
        str, typer.Argument(help="A named set, such as fpn or faster-rcnn-9, or a YAML file.")
    ],
    as_json: Json = False,
) -> None:
    """The boxes of a set's first cell, and a drawing of them."""
    boxes, table = anchors.show(request, name)
    if as_json:
        print_json(boxes)
    else:
        table.show()


@app.command()
@with_flags(*flags.DATA, *_SETTINGS, *flags.MACHINE, *flags.KEPT_RUNS)
def compare(
    request: Request,
    annotations: Annotations = None,
    sets: Annotated[
        str, typer.Option(help="Names or files, such as fpn,mine.yaml. [default: every named set]")
    ] = "",
    train: Annotated[
        bool, typer.Option("--train", help="Also train an RPN with each set.")
    ] = False,
    impl: Annotated[str, typer.Option(help="The implementations that train.")] = "repro",
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs for each set.")] = 1,
    plots: Plots = True,
    as_json: Json = False,
) -> None:
    """How well each set covers the training objects.

    Without --train, the profile is `full` unless given.
    """
    request = _with_annotations(request, annotations)
    trained_by = comma_list(impl) if train else []
    conclude(anchors.compare(request, comma_list(sets), trained_by, seeds, plots), as_json)


@app.command()
@with_flags(*flags.DATA, *_SETTINGS, "out")
def search(
    request: Request,
    annotations: Annotations = None,
    start: Annotated[
        str, typer.Option(help="The set to beat. It gives the levels and the convention.")
    ] = "fpn",
    budget: Annotated[
        int | None, typer.Option(min=1, help="Anchors per image. [default: as many as --start]")
    ] = None,
    plots: Plots = True,
    as_json: Json = False,
) -> None:
    """Fit sizes and ratios on the training split, and report them on the validation split."""
    request = _with_annotations(request, annotations)
    conclude(anchors.search(request, start, budget, plots), as_json)


def _with_annotations(request: Request, annotations: Path | None) -> Request:
    if annotations is None:
        return request
    if request.data:
        raise InputError("Give --data or --annotations, not both.")
    if not annotations.is_file():
        raise InputError(f"There is no file {annotations}.")
    return replace(request, data=annotations)
