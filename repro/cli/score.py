"""Scores of anyone's result file."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from repro.cli.flags import Json, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import Request
lazy from repro.data.coco import read_annotations, read_results
lazy from repro.data.problems import Problems
lazy from repro.metrics.cautions import cautions
lazy from repro.metrics.coco import Precision, coco_recall
lazy from repro.metrics.recall import BestPairRecall
lazy from repro.report.grid import Grid, points

app = typer.Typer()


@app.command()
@with_flags("scorer")
def score(
    request: Request,
    truth: Annotated[Path, typer.Argument(help="A COCO annotation file.")],
    results: Annotated[Path, typer.Argument(help="A COCO result file.")],
    proposals: Annotated[
        bool, typer.Option("--proposals", help="AR, ignoring classes, instead of AP.")
    ] = False,
    matching: Annotated[
        Literal["best-pair", "coco"] | None, typer.Option(help="For AR. [default: best-pair]")
    ] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Add each class's AP.")] = False,
    as_json: Json = False,
) -> None:
    """COCO's twelve statistics of detections, or the average recall of proposals."""

    if (matching and not proposals) or (per_class and proposals):
        raise InputError("--matching goes with --proposals, and --per-class without it.")
    problems = Problems()
    split = read_annotations(truth, problems=problems)
    found = read_results(results, split, proposals=proposals)
    for note in (*problems.notes(), *cautions(split, found, proposals=proposals)):
        print(note, file=sys.stderr)
    if proposals:
        scores = (
            coco_recall(split, found, request.scorer)
            if matching == "coco"
            else BestPairRecall(split, found).scores()
        )
        show_scores(f"Proposal AR, {matching or 'best-pair'} matching", scores, [], as_json)
    else:
        precision = Precision(split, found, request.scorer)
        show_scores(
            "Detections", precision.scores(), precision.per_class() if per_class else [], as_json
        )


def show_scores(
    title: str,
    scores: dict[str, float | None],
    per_class: list[tuple[str, float | None]],
    as_json: bool,
) -> None:
    if as_json:
        print_json(
            scores
            | (
                {"per_class": [{"class": name, "AP": ap} for name, ap in per_class]}
                if per_class
                else {}
            )
        )
        return

    notes = ["n/a: there is no object of that size."] * (None in scores.values())
    Grid(
        title, list(scores), [[list(map(points, scores.values()))]], notes, range(len(scores))
    ).show()
    if per_class:
        Grid(
            "By class",
            ["class", "AP"],
            [[[name, points(ap)] for name, ap in per_class]],
            (),
            range(1, 2),
        ).show()
