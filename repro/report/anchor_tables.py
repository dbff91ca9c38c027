"""The coverage of anchor sets, as numbers and tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from repro.data.split import Array, Split
from repro.metrics.coverage import Coverage, Placed
from repro.metrics.recall import SIZE_BUCKETS, Scores
from repro.report.grid import Grid, spread
from repro.settings.recipe import Recipe

type Numbers = dict[str, Any]  # by the keys of `_COLUMNS`; None where there is no object


class _Column(NamedTuple):
    heading: str
    number_format: str


_SIZE_NAMES = {"s": "small", "m": "medium", "l": "large"}
_COLUMNS = {
    "objects": _Column("objects", ","),
    "mean_best_iou": _Column("mean best IoU", ".3f"),
    "covered_50": _Column("% at 0.5", ".1f"),
    "covered_70": _Column("% at 0.7", ".1f"),
    "best_anchor_only": _Column("% best only", ".1f"),
    "no_positive": _Column("% none", ".1f"),
    "positives_per_object": _Column("positives", ".1f"),
    "anchors_per_image": _Column("anchors", ",.0f"),
    "crossing_border": _Column("% crossing", ".1f"),
}
_LEGEND = (
    "% at 0.5, 0.7: objects with an anchor of that IoU. Best only: objects whose positives all "
    "come from the best-anchor rule. None: objects with no positive. Positives are per object, "
    "anchors per image. Crossing: anchors that reach over the border."
)


@dataclass
class SetResult:
    """One anchor set on one split."""

    name: str
    recipe: Recipe
    split: Split
    placed: Placed
    coverage: Coverage
    trained: dict[str, list[Scores]] = field(default_factory=dict)  # implementation -> each seed's

    def overall(self) -> Numbers:
        return self.of_objects() | self.of_anchors()

    def of_objects(self, chosen: Array | slice = slice(None)) -> Numbers:
        iou = self.coverage.best_iou[chosen]
        positives = self.coverage.positives[chosen]
        per_object = {
            "mean_best_iou": iou.astype(np.float64),
            "covered_50": 100 * (iou >= 0.5),
            "covered_70": 100 * (iou >= 0.7),
            "best_anchor_only": 100 * ((positives > 0) & (iou < self.recipe.rpn.positive_iou)),
            "no_positive": 100 * (positives == 0),
            "positives_per_object": positives,
        }
        numbers: Numbers = {"objects": len(iou)}
        for key, values in per_object.items():
            numbers[key] = float(values.mean()) if len(values) else None
        return numbers

    def of_anchors(self, levels: int | slice = slice(None)) -> dict[str, float]:
        anchors = int(self.coverage.anchors_by_level[levels].sum())
        crossing = int(self.coverage.crossing_by_level[levels].sum())
        return {
            "anchors_per_image": anchors / len(self.split),
            "crossing_border": 100 * crossing / anchors,
        }

    def by_size(self) -> list[tuple[str, Numbers]]:
        areas = self.split.areas[self.placed.objects]
        return [
            (_SIZE_NAMES[size], self.of_objects((areas >= low) & (areas <= high)))
            for size, (low, high) in SIZE_BUCKETS.items()
        ]

    def by_level(self) -> list[tuple[str, Numbers]]:
        letter = "P" if self.recipe.pyramid.enabled else "C"
        groups = []
        for position, level in enumerate(self.recipe.rpn.levels):
            of_objects = self.of_objects(self.coverage.best_level == position)
            groups.append((f"{letter}{level}", of_objects | self.of_anchors(position)))
        return groups

    def by_class(self) -> list[tuple[str, Numbers]]:
        labels = self.split.labels[self.placed.objects]
        return [
            (str(self.split.classes[label]), self.of_objects(labels == label))
            for label in np.unique(labels)
        ]

    def breakdowns(self) -> dict[str, list[tuple[str, Numbers]]]:
        return {"size": self.by_size(), "level": self.by_level(), "class": self.by_class()}

    def as_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"anchor_set": self.name} | self.overall()
        for kind, groups in self.breakdowns().items():
            document[f"by_{kind}"] = dict(groups)
        if self.trained:
            document["trained"] = self.trained
        return document


def coverage_tables(results: Sequence[SetResult], title: str) -> list[Grid]:
    """Overall, by size, by level, and trained if any set was."""
    by_size = [(result.name, result.by_size()) for result in results]
    by_level = [(result.name, result.by_level()) for result in results]
    tables = [
        _overall_table(results, title),
        _breakdown_table("size", by_size, "By annotated area, as in COCO."),
        _breakdown_table("level", by_level, "An object counts at the level of its best anchor."),
    ]
    if any(result.trained for result in results):
        tables.append(_trained_table(results))
    return tables


def csv_lines(results: Sequence[SetResult]) -> tuple[list[str], list[list[Any]]]:
    """The header and the lines of a file with every breakdown."""
    lines = []
    for result in results:
        breakdowns = {"all": [("", result.overall())]} | result.breakdowns()
        for kind, groups in breakdowns.items():
            for group, numbers in groups:
                lines.append([result.name, kind, group, *map(numbers.get, _COLUMNS)])
    return ["anchor_set", "by", "group", *_COLUMNS], lines


def _overall_table(results: Sequence[SetResult], title: str) -> Grid:
    image_count = len(results[0].split)
    short_side = results[0].recipe.input.short_side
    method = f"Measured on {image_count:,} images at short side {short_side}, unflipped."
    header = ["set", *(column.heading for column in _COLUMNS.values())]
    lines = [[result.name, *_cells(result.overall())] for result in results]
    return Grid(title, header, [lines], [method, _LEGEND], range(1, len(header)))


def _breakdown_table(
    kind: str, sets: list[tuple[str, list[tuple[str, Numbers]]]], note: str
) -> Grid:
    """A section for each of `sets`, which are names with their groups' numbers."""
    sections = [
        [[name, group, *_cells(numbers)] for group, numbers in groups] for name, groups in sets
    ]
    _, first_groups = sets[0]
    _, first_numbers = first_groups[0]
    header = ["set", kind, *(_COLUMNS[key].heading for key in first_numbers)]
    return Grid(f"By {kind}", header, sections, [note], range(2, len(header)))


def _trained_table(results: Sequence[SetResult]) -> Grid:
    lines = []
    first_recalls: dict[str, list[float]] = {}  # by implementation, the first set's AR1000
    for result in results:
        mean_best_iou = f"{fmean(result.coverage.best_iou.tolist()):.3f}"
        for impl, runs in result.trained.items():
            recalls = _scores(runs, "AR1000")
            gain = ""
            if impl not in first_recalls:
                first_recalls[impl] = recalls
            elif recalls:
                pairs = zip(recalls, first_recalls[impl], strict=True)
                gain = spread([recall - first for recall, first in pairs], signed=True)
            scores = [spread(_scores(runs, "AR100")), spread(recalls), gain]
            lines.append([result.name, impl, mean_best_iou, *scores, str(len(runs))])

    header = [
        "set",
        "implementation",
        "mean best IoU",
        "AR100",
        "AR1000",
        "AR1000 less the first set's",
        "seeds",
    ]
    train = results[0].recipe.train
    schedule = f"{train.steps} steps of {train.batch}"
    notes = [
        f"An RPN for each set, {schedule}, scored on the validation split.",
        "± is the standard deviation over seeds.",
    ]
    return Grid("Trained, measured", header, [lines], notes, range(2, len(header)))


def _scores(runs: list[Scores], metric: str) -> list[float]:
    return [score for run in runs if (score := run[metric]) is not None]


def _cells(numbers: Numbers) -> list[str]:
    return [
        "n/a" if value is None else format(value, _COLUMNS[key].number_format)
        for key, value in numbers.items()
    ]
