"""Commands about one model."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from repro.cli import flags
from repro.cli.flags import Json, print_json, with_flags
from repro.cli.score import show_scores
from repro.settings.request import Request
lazy from repro.harness import single
lazy from repro.harness.exchange import export_weights, import_weights
lazy from repro.harness.predict import Predictor, predict_folder
lazy from repro.runs.busy_machine import give_way_when_busy
lazy from repro.runs.process import keep_freed_memory
lazy from repro.user_code.reference import users_frames

app = typer.Typer()
weights_app = typer.Typer(help="Checkpoints from and to MMDetection.", no_args_is_help=True)
app.add_typer(weights_app, name="weights")

Model = Annotated[
    Path, typer.Argument(help="A weights.safetensors from `train` or `weights import`.")
]
Proposer = Annotated[
    Path | None, typer.Option(help="For a Fast R-CNN: the weights of the RPN that proposes for it.")
]


@app.command()
@with_flags(*flags.ALL, recipe="1x")
def train(
    request: Request,
    row: Annotated[str, typer.Option(help="The architecture, such as joint, 1c or 2c.")] = "joint",
    impl: flags.Impl = "repro",
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    as_json: Json = False,
) -> None:
    """Train one model, and score it on the validation split."""
    (weights, proposer, scores, data), summary = single.train(request, row, impl, seed)
    if as_json:
        files = {"weights": str(weights), "proposer": proposer and str(proposer)}
        caps = {"caps": summary.caps} if summary.caps else {}
        print_json({**files, "data": data, **scores, **caps})
        return
    show_scores(f"Row {row}, on {data}", scores, [], as_json, summary.caps)
    print(f"Weights: {weights}")
    if proposer:
        print(f"Proposer: {proposer}")


@app.command()
@with_flags(*flags.DATA, "precision", "device", "nproc", "scorer", "trust_code")
def evaluate(
    request: Request,
    weights: Model,
    proposer: Proposer = None,
    impl: flags.Impl = "repro",
    out: Annotated[Path | None, typer.Option(help="A folder for the COCO result file.")] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Add each class's AP.")] = False,
    as_json: Json = False,
) -> None:
    """A model's scores on the validation split of a data set."""
    data, summary = single.evaluate(replace(request, out=out), weights, proposer, impl)
    title = f"{weights}, on {data}"
    show_scores(
        title, summary.scores, summary.per_class if per_class else [], as_json, summary.caps
    )


@app.command()
@with_flags("precision", "device", "trust_code")
def predict(
    request: Request,
    weights: Model,
    images: Annotated[Path, typer.Argument(help="An image, or a folder of them.")],
    proposer: Proposer = None,
    out: Annotated[Path, typer.Option(help="For results.json and pictures/.")] = Path(
        "outputs/predictions"
    ),
    pictures: Annotated[bool, typer.Option(help="Draw the boxes on a copy of each image.")] = True,
    min_score: Annotated[
        float, typer.Option(min=0, max=1, help="The least score of a box that is drawn.")
    ] = 0.5,
    as_json: Json = False,
) -> None:
    """A model's boxes on any images, as COCO results and as pictures."""
    keep_freed_memory()
    give_way_when_busy()
    predictor = Predictor(
        weights,
        proposer,
        device=request.device,
        precision=request.precision,
        trust_code=request.trust_code,
    )
    with users_frames(predictor.card.recipe.references):
        results = predict_folder(predictor, images, out, min_score if pictures else None)
    counted = f"{len(results)} boxes are in {out / 'results.json'}"
    if as_json:
        print_json(results)
    elif pictures:
        print(f"{counted}, and pictures in {out / 'pictures'}")
    else:
        print(counted)


@weights_app.command("import")
@with_flags("recipe", "profile", "overrides", recipe="1x", profile="full")
def import_(
    request: Request,
    source: Annotated[
        Path, typer.Argument(help="A checkpoint of MMDetection's RPN or Faster R-CNN with FPN.")
    ],
    target: Annotated[Path, typer.Argument(help="The .safetensors file to write.")],
    data: Annotated[
        Path | None, typer.Option(help="The data that it was trained on, for its classes.")
    ] = None,
) -> None:
    """Convert MMDetection's checkpoint to a model file of ours. No code in it is run."""
    card, assumptions = import_weights(source, target, replace(request, data=data))
    recipe = card.recipe
    kind = "a detector" if recipe.has_roi_head else "an RPN"
    sizes = [size * recipe.input.object_scale for size in recipe.anchors.sizes]
    print(
        f"Wrote {target}: {kind} on ResNet-{recipe.backbone.depth}, {recipe.backbone.style} style, "
        f"at short side {recipe.input.short_side}, "
        f"with anchors of {', '.join(f'{size:g}' for size in sizes)} pixels."
    )
    for assumption in assumptions:
        print(assumption, file=sys.stderr)


@weights_app.command("export")
def export(
    source: Model, target: Annotated[Path, typer.Argument(help="The .pth file to write.")]
) -> None:
    """Convert a model file of ours to a checkpoint for MMDetection."""
    export_weights(source, target)
    print(f"Wrote {target}.")
