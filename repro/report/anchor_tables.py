"""The coverage of anchor sets, as numbers and tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from repro.data.split import Array, Split
from repro.metrics.coverage import Coverage, Placed
from repro.metrics.recall import SIZE_BUCKETS, Scores
from repro.report.grid import Grid, spread
from repro.settings.recipe import Recipe

_SIZES = {"s": "small", "m": "medium", "l": "large"}
_COLUMNS = {
    "objects": ("objects", ","),
    "mean_best_iou": ("mean best IoU", ".3f"),
    "covered_50": ("% at 0.5", ".1f"),
    "covered_70": ("% at 0.7", ".1f"),
    "best_anchor_only": ("% best only", ".1f"),
    "no_positive": ("% none", ".1f"),
    "positives_per_object": ("positives", ".1f"),
    "anchors_per_image": ("anchors", ",.0f"),
    "crossing_border": ("% crossing", ".1f"),
}
_KEY = (
    "% at 0.5, 0.7: objects with an anchor of that IoU. Best only: objects whose positives all come from the "
    "best-anchor rule. None: objects with no positive. Positives are per object, anchors per image. Crossing: "
    "anchors that reach over the border."
)


@dataclass
class SetResult:
    name: str
    recipe: Recipe
    split: Split
    placed: Placed
    coverage: Coverage
    trained: dict[str, list[Scores]] = field(
        default_factory=dict
    )  # by implementation, one for each seed

    def of_objects(self, chosen: Array | slice = slice(None)) -> dict[str, Any]:
        iou, positives = self.coverage.best_iou[chosen], self.coverage.positives[chosen]
        values = {
            "mean_best_iou": iou.astype(np.float64),
            "covered_50": 100 * (iou >= 0.5),
            "covered_70": 100 * (iou >= 0.7),
            "best_anchor_only": 100 * ((positives > 0) & (iou < self.recipe.rpn.positive_iou)),
            "no_positive": 100 * (positives == 0),
            "positives_per_object": positives,
        }
        return {"objects": len(iou)} | {
            key: float(one.mean()) if len(iou) else None for key, one in values.items()
        }

    def of_anchors(self, levels: slice = slice(None)) -> dict[str, float]:
        anchors, crossing = (
            int(one[levels].sum())
            for one in (self.coverage.anchors_by_level, self.coverage.crossing_by_level)
        )
        return {
            "anchors_per_image": anchors / len(self.split),
            "crossing_border": 100 * crossing / anchors,
        }

    def breakdowns(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        areas, labels = (
            self.split.areas[self.placed.objects],
            self.split.labels[self.placed.objects],
        )
        for size, (low, high) in SIZE_BUCKETS.items():
            yield "size", _SIZES[size], self.of_objects((areas >= low) & (areas <= high))
        for position, level in enumerate(self.recipe.rpn.levels):
            own = self.of_objects(self.coverage.best_level == position)
            yield (
                "level",
                self.level_name(level),
                own | self.of_anchors(slice(position, position + 1)),
            )
        for label in np.unique(labels):
            yield "class", str(self.split.classes[label]), self.of_objects(labels == label)

    def level_name(self, level: int) -> str:
        return f"{'P' if self.recipe.pyramid.enabled else 'C'}{level}"

    def as_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {"anchor_set": self.name} | self.of_objects() | self.of_anchors()
        for kind, name, numbers in self.breakdowns():
            result.setdefault(f"by_{kind}", {})[name] = numbers
        return result | ({"trained": self.trained} if self.trained else {})


def coverage_tables(results: Sequence[SetResult], title: str) -> list[Grid]:
    """Overall, by size, by level, and trained if any set was."""
    settings = results[0].recipe.input
    method = f"Measured on {len(results[0].split):,} images at short side {settings.short_side}, unflipped."
    overall = [[one.name, *_cells(one.of_objects() | one.of_anchors())] for one in results]
    header = ["set", *(name for name, _ in _COLUMNS.values())]
    tables = [Grid(title, header, [overall], [method, _KEY], range(1, len(header)))]
    notes = {
        "size": "By annotated area, as in COCO.",
        "level": "An object counts at the level of its best anchor.",
    }
    for kind, note in notes.items():
        sections = [
            [
                [one.name, name, *_cells(numbers)]
                for own, name, numbers in one.breakdowns()
                if own == kind
            ]
            for one in results
        ]
        own_header = ["set", kind, *header[1:]][: len(sections[0][0])]
        tables.append(Grid(f"By {kind}", own_header, sections, [note], range(2, len(own_header))))
    if any(one.trained for one in results):
        tables.append(_trained_table(results))
    return tables


def csv_lines(results: Sequence[SetResult]) -> tuple[list[str], list[list[Any]]]:
    lines = [
        [one.name, kind, name, *map(numbers.get, _COLUMNS)]
        for one in results
        for kind, name, numbers in [
            ("all", "", one.of_objects() | one.of_anchors()),
            *one.breakdowns(),
        ]
    ]
    return ["anchor_set", "by", "group", *_COLUMNS], lines


def _trained_table(results: Sequence[SetResult]) -> Grid:
    lines = []
    baselines: dict[str, list[float]] = {}
    for one in results:
        for impl, runs in one.trained.items():
            recalls = [
                [score for run in runs if (score := run[name]) is not None]
                for name in ("AR100", "AR1000")
            ]
            gains = [
                own - first
                for own, first in zip(
                    recalls[1], baselines.setdefault(impl, recalls[1]), strict=True
                )
            ]
            gain = spread(gains, signed=True) if gains and baselines[impl] is not recalls[1] else ""
            coverage = f"{fmean(one.coverage.best_iou.tolist()):.3f}"
            lines.append([one.name, impl, coverage, *map(spread, recalls), gain, str(len(runs))])
    header = [
        "set",
        "side",
        "mean best IoU",
        "AR100",
        "AR1000",
        "AR1000 less the first set's",
        "seeds",
    ]
    train = results[0].recipe.train
    note = f"An RPN for each set, {train.steps} steps of {train.batch}, scored on the validation split."
    return Grid(
        "Trained, measured",
        header,
        [lines],
        [note, "± is the standard deviation over seeds."],
        range(2, len(header)),
    )


def _cells(numbers: dict[str, Any]) -> list[str]:
    return [
        "n/a" if numbers[key] is None else format(numbers[key], form)
        for key, (_, form) in _COLUMNS.items()
        if key in numbers
    ]
