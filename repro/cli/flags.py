"""The flags that several commands share."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Exit, Option

lazy from repro.harness.options import Options
lazy from repro.report.finding import Finding

Json = Annotated[bool, Option("--json", help="Print one JSON document instead of a table.")]
Rows = Annotated[str, Option(help="Rows to run, such as a,c or 2c,3c.", show_default=False)]
Impl = Annotated[str, Option(help="repro or mmdet.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[Literal["fp32", "bf16"], Option(help="Of the network's layers, on every side.")]
Scorer = Annotated[Literal["hotcoco", "pycocotools"], Option(help="The library behind COCO's statistics.")]
Overrides = Annotated[list[str] | None, Option("--set", help="Replace a setting, such as train.steps=100.")]
Recipe = Annotated[str, Option(help="paper, 1x or a YAML file.")]

TrainImages = Annotated[Path | None, Option(help="The folder of training images, if it is not found.")]
ValAnnotations = Annotated[Path | None, Option(help="The validation split's annotation file.")]
ValImages = Annotated[Path | None, Option(help="The folder of validation images, if it is not found.")]
Rescale = Annotated[bool, Option("--rescale", help="Stretch images that are not of their annotated size.")]

OF_DATA = ("data", "val_share", "train_annotations", "train_images", "val_annotations", "val_images", "rescale")
OF_KEPT_RUNS = ("checkpoint_seconds", "resume", "tensorboard")
_SHARED: dict[str, tuple[Any, Any]] = {
    "data": (Annotated[Path | None, Option(help="A COCO-format data set. [default: generated scenes]")], None),
    "val_share": (Annotated[float | None, Option(help="Hold out this share of a lone split, such as 0.2.")], None),
    "train_annotations": (Annotated[Path | None, Option(help="The training split's annotation file.")], None),
    "train_images": (TrainImages, None),
    "val_annotations": (ValAnnotations, None),
    "val_images": (ValImages, None),
    "rescale": (Rescale, False),
    "recipe": (Recipe, "paper"),
    "profile": (
        Annotated[str | None, Option(help="smoke, gate, demo, quick or full. [default: demo; quick with --data]")],
        None,
    ),
    "overrides": (Overrides, None),
    "anchors": (Annotated[str | None, Option(help="A named anchor set, or a YAML file with one.")], None),
    "precision": (Precision, "fp32"),
    "device": (Device, "auto"),
    "nproc": (Annotated[int, Option(min=1, max=1024, help="Ranks on this machine: one for each GPU.")], 1),
    "compile": (Annotated[Literal["auto", "on", "off"], Option(help="auto: for long runs on a GPU.")], "auto"),
    "out": (
        Annotated[Path | None, Option(help="For runs, tables and plots. [default: under outputs/]")],
        None,
    ),
    "scorer": (Scorer, "hotcoco"),
    "checkpoint_seconds": (Annotated[float, Option(min=0, help="Time between checkpoints.")], 120),
    "resume": (Annotated[list[str] | None, Option(help="Use this run although the code has changed.")], None),
    "tensorboard": (Annotated[bool, Option("--tensorboard", help="Write live loss curves into each run.")], False),
}


def with_options(*without: str, **defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the shared flags to a command, whose first parameter receives them as one `Options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        names = [name for name in _SHARED if name not in without]

        @wraps(command)
        def wrapper(**given: Any) -> None:

            shared = {name: given.pop(name) for name in names}
            stated = {name: value for name, value in shared.items() if value is not None and value is not False}
            command(Options(**stated, stated=list(stated)), **given)

        parameters = list(inspect.signature(command).parameters.values())[1:]
        for name in names:
            annotation, default = _SHARED[name]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=defaults.get(name, default), annotation=annotation))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=1, allow_nan=False))


def conclude(finding: Finding, as_json: bool) -> None:
    if as_json:
        print_json(finding.data)
    else:
        finding.show()
    if finding.passed is False:
        raise Exit(1)
