"""Commands about data sets."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from repro.cli.flags import Json, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import Request
lazy from repro.data.download import ARCHIVES, OFFICIAL, download_coco
lazy from repro.harness.data_check import check_data
lazy from repro.runs.progress import progress_bar

_PLOTS = Path("outputs/data-check")
_COCO_FOLDER = Path("data/coco")

app = typer.Typer(help="Check your data, or fetch COCO.", no_args_is_help=True)


@app.command()
@with_flags("train_annotations", "train_images", "val_annotations", "val_images", "rescale")
def check(
    request: Request,
    data: Annotated[Path | None, typer.Argument(help="A data folder or annotation file.")] = None,
    images: Annotated[bool, typer.Option(help="Decode every image.")] = True,
    out: Annotated[Path, typer.Option(help="For the plots of sizes and classes.")] = _PLOTS,
    as_json: Json = False,
) -> None:
    """List every problem at once, with what is kept, repaired and dropped. Exits 1 on an error."""

    source = replace(request, data=data)
    if not source.names_data:
        raise InputError("Name a data folder, or give --train-annotations or --val-annotations.")
    result = check_data(source, images=images, plots=out)
    if as_json:
        print_json(result.as_json())
    else:
        result.as_grid().show()
        if any(len(split.xywh) for split in result.splits.values()):
            print(f"Plots are in {out}")
    if result.problems.errors:
        raise typer.Exit(1)


@app.command()
def download(
    _: Annotated[Literal["coco"], typer.Argument(metavar="coco")],
    out: Annotated[
        Path, typer.Option(help="The folder to fill; pass it to --data afterwards.")
    ] = _COCO_FOLDER,
    val_only: Annotated[
        bool, typer.Option("--val-only", help="1.1 GB instead of 20 GB: no training images.")
    ] = False,
    mirror: Annotated[
        str | None, typer.Option(help="A server with the official paths and archives.")
    ] = None,
) -> None:
    """Fetch, verify and unpack COCO 2017. After an interruption, the same command carries on."""

    names = [name for name in ARCHIVES if not (val_only and name == "train2017")]
    with progress_bar("starting") as show:
        download_coco(
            out,
            names,
            mirror or OFFICIAL,
            lambda what, done, total: show(f"{what}, MB", done >> 20, total >> 20),
        )
    print(f"COCO is in {out}. Its terms of use are at https://cocodataset.org/#termsofuse")
