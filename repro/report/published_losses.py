"""A full run's loss beside that of a published run of the same model, to show a bad run early."""

import csv
import statistics
from collections.abc import Sequence
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repro.backend.spec import RunSpec
from repro.files import RESOURCES
from repro.runs.run_state import RunState
from repro.settings import changes
from repro.settings.catalog import Catalog
lazy from repro.report.style import panels, plain_log_axis, save, styled

_FOLDER = RESOURCES / "results/published-losses"
_CURVES = {
    "1c": ("detectron2-rpn-fpn-1x.csv", "Detectron2's RPN on FPN"),
    "1a": ("detectron2-rpn-c4-1x.csv", "Detectron2's RPN on C4"),
    "joint": ("mmdetection-faster-fpn-1x.csv", "MMDetection's Faster R-CNN on FPN"),
}
_COCO_CLASSES = 80
_LEAVE_THE_LOSS_ALONE = changes.IMAGENET | {"input.val_images", "train.steps", "train.epochs"}
_SMOOTHED_STEPS = 20


class Curve(NamedTuple):
    title: str
    images: list[float]  # seen so far
    losses: dict[str, list[float]]  # the terms that the run defines in the same way


class Beside(NamedTuple):
    """The sum of a curve's terms over the run's last steps, and at as many images in the curve."""

    terms: list[str]
    measured: float
    published: float


def published_curve(spec: RunSpec) -> Curve | None:
    """None unless the run trains one of these rows, unchanged, at the `full` profile on COCO."""
    if spec.row not in _CURVES or spec.action != "train" or len(spec.classes) != _COCO_CLASSES:
        return None
    values = changes.values_of(spec.recipe)
    if spec.recipe.backbone.weights == "random" or not any(
        changes.differences(values, _full_settings(recipe, spec.row)).keys()
        <= _LEAVE_THE_LOSS_ALONE
        for recipe in ("1x", "paper")
    ):
        return None

    file, title = _CURVES[spec.row]
    lines = list(csv.DictReader((_FOLDER / file).read_text().splitlines()))
    columns = {name: [float(line[name]) for line in lines] for name in lines[0]}
    images = columns.pop("images")
    # The published runs fit boxes with L1, and the paper's smooth L1 is lower for the same boxes.
    if spec.recipe.rpn.smooth_l1_beta:
        columns = {term: losses for term, losses in columns.items() if term.endswith("_class")}
    return Curve(title, images, columns)


def latest_beside_published(run: RunState) -> Beside | None:
    if not run.log or not (curve := published_curve(run.spec)):
        return None
    recent = run.log[-5 * _SMOOTHED_STEPS :]
    images = [entry["step"] * run.spec.recipe.train.batch for entry in recent]
    published = np.interp(images, curve.images, np.sum([*curve.losses.values()], axis=0))
    measured = sum(_mean_loss(recent, term) for term in curve.losses)
    return Beside(list(curve.losses), measured, float(published.mean()))


def write_plot(runs: Sequence[RunState], png: Path) -> None:
    """A panel for each term of each published curve, with the runs that it stands beside."""
    by_panel: dict[tuple[str, str], tuple[Curve, list[RunState]]] = {}
    for run in runs:
        if run.log and (curve := published_curve(run.spec)):
            for term in curve.losses:
                by_panel.setdefault((curve.title, term), (curve, []))[1].append(run)

    with styled():
        figure, all_axes = panels(len(by_panel), 2, (6, 3.8))
        for axes, (title, term) in zip(all_axes, by_panel, strict=True):
            curve, its_runs = by_panel[title, term]
            axes.plot(curve.images, curve.losses[term], color="0.2", label=f"{title}, published")
            for run in its_runs:
                axes.plot(*_smoothed(run, term), linewidth=1, label=f"{run.spec.label}, measured")
            plain_log_axis(axes, "x", base=10)  # the first minutes matter most
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.set(xlabel="images seen", ylabel=f"{term} loss", ylim=(0, None))
            axes.legend(fontsize="small")
        save(figure, png)


@cache
def _full_settings(recipe: str, row: str) -> changes.Values:
    return changes.values_of(Catalog.load(recipe, "full").recipe(row))


def _smoothed(run: RunState, term: str) -> tuple[list[int], list[float]]:
    stretches = list(batched(run.log, _SMOOTHED_STEPS, strict=False))
    images = [stretch[-1]["step"] * run.spec.recipe.train.batch for stretch in stretches]
    return images, [_mean_loss(stretch, term) for stretch in stretches]


def _mean_loss(entries: Sequence[dict[str, Any]], term: str) -> float:
    return statistics.fmean(entry["losses"][term] for entry in entries)
