"""Scores of anyone's result file."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from repro.cli.flags import Json, print_json, with_flags
from repro.errors import InputError
from repro.settings.request import Request
lazy from repro.harness.score import score_results
lazy from repro.report.grid import Grid, points

app = typer.Typer()


@app.command()
@with_flags("scorer")
def score(
    request: Request,
    truth: Annotated[
        Path, typer.Argument(help="A COCO annotation file, or a COCO, VOC or YOLO folder.")
    ],
    results: Annotated[Path, typer.Argument(help="A COCO result file, which may be compressed.")],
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
    if proposals:
        matching = matching or "best-pair"
    answer = score_results(truth, results, matching, request.scorer)
    for note in answer.notes:
        print(note, file=sys.stderr)

    title = f"Proposal AR, {matching} matching" if proposals else "Detections"
    by_class = answer.per_class if per_class else []
    label = answer.caps.label()
    part = answer.on_images_with_results
    if not part:
        show_scores(title, answer.scores, by_class, as_json, label)
    elif as_json:
        part_document = {"on_images_with_results": {"images": part.images, **part.scores}}
        print_json(_document(answer.scores, by_class, label) | part_document)
    else:
        whole_title = f"{title}, on all {answer.images} images"
        show_scores(whole_title, answer.scores, by_class, as_json, label)
        part_title = f"{title}, on the {part.images} images that have results"
        show_scores(part_title, part.scores, [], as_json, label)


def show_scores(
    title: str,
    scores: dict[str, float | None],
    per_class: list[tuple[str, float | None]],
    as_json: bool,
    caps_label: str = "",
) -> None:
    """`caps_label` is `Caps.label()`."""
    if as_json:
        print_json(_document(scores, per_class, caps_label))
        return

    notes = [caps_label] if caps_label else []
    if None in scores.values():
        notes.append("n/a: there is no object of that size.")
    line = [points(score) for score in scores.values()]
    Grid(title, list(scores), [[line]], notes, range(len(scores))).show()
    if per_class:
        lines = [[name, points(ap)] for name, ap in per_class]
        Grid("By class", ["class", "AP"], [lines], numbers=[1]).show()


def _document(
    scores: dict[str, float | None], per_class: list[tuple[str, float | None]], caps_label: str
) -> dict[str, Any]:
    document: dict[str, Any] = dict(scores)
    if per_class:
        document["per_class"] = [{"class": name, "AP": ap} for name, ap in per_class]
    if caps_label:
        document["caps"] = caps_label
    return document
