"""A breakdown of the difference between two sets of boxes, as tables, JSON and CSV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repro.data.split import Array
from repro.metrics.breakdown import FEWEST_IMAGES, RESAMPLES, Breakdown, Difference
from repro.metrics.caps import caps_for
from repro.metrics.significance import CONFIDENCE
from repro.report.grid import Grid

MOST_IMAGES = 6
_MOST_CLASSES = 12  # in a terminal; the page and the CSV file have them all
_MOST_CONFUSED = 6
_LOPSIDED_SHARE = 0.8  # of the objects, in one size bin

type Record = dict[str, Any]


class ConfusionMatrix(NamedTuple):
    """Objects in rows and detections in columns. The last of each is background."""

    names: list[str]
    a: Array
    b: Array


@dataclass(frozen=True)
class BreakdownReport:
    breakdown: Breakdown
    data: str
    labels: tuple[str, str] = ("A", "B")  # short, to head a column
    sources: Sequence[str] = ()  # what each label stands for
    notes: Sequence[str] = ()

    def answer(self) -> str:
        headline = self.breakdown.headline
        a, b = self.labels
        scores = f"{headline.name} goes from {headline.a:.2f} ({a}) to {headline.b:.2f} ({b})"
        if headline.verdict is None:
            return f"Unclear: {scores}. An interval needs objects in {FEWEST_IMAGES} images."
        return (
            f"{headline.verdict.capitalize()}: {scores}, a difference of {headline.change:+.2f} "
            f"({CONFIDENCE:.0%} interval {_interval(headline)})."
        )

    def tables(self) -> list[Grid]:
        tables = [
            self.overall_table(),
            self.class_table(_MOST_CLASSES),
            self.size_table(),
            self.error_table(),
        ]
        if not self.breakdown.proposals:
            tables.append(self.confusion_table(_MOST_CONFUSED))
        if self.changed_images():
            tables.append(self.image_table())
        return tables

    def overall_table(self) -> Grid:
        images = len(self.breakdown.truth)
        notes = [
            *self.sources,
            f"The interval is from {RESAMPLES} paired resamples of the {images} images. It covers "
            "the choice of images, not the luck of a training run.",
            *self._all_notes(),
        ]
        return self._differences(f"Scores on {self.data}", "score", self.breakdown.overall, notes)

    def class_table(self, most: int | None = None) -> Grid:
        classes = self.breakdown.by_class
        notes = []
        if most and len(classes) > most:
            moved = [row for row in classes if _change(row)]
            moved.sort(key=lambda row: (row.verdict not in ("better", "worse"), -abs(_change(row))))
            notes.append(f"{len(moved)} of {len(classes)} classes moved.")
            if len(moved) > most:
                notes.append(f"These {most} moved most; those with a clear verdict go first.")
            classes = sorted(moved[:most], key=_change)
        if any(row.low is None for row in classes):
            notes.append(f"A class in fewer than {FEWEST_IMAGES} images has no interval.")
        if len(classes) > 1:
            notes.append("About one interval in twenty leaves out zero by chance alone.")
        title = f"{self.breakdown.headline.name} by class"
        return self._differences(title, "class", classes, notes)

    def size_table(self) -> Grid:
        breakdown = self.breakdown
        notes = ["An object's size is the square root of its area."]
        fullest = max(row.objects for row in breakdown.by_size)
        if fullest > _LOPSIDED_SHARE * breakdown.headline.objects:
            sides = np.sqrt(breakdown.truth.areas[~breakdown.truth.crowd])
            thirds = np.unique(np.quantile(sides, [1 / 3, 2 / 3]).round().clip(min=1))
            borders = ",".join(f"{side:g}" for side in thirds)
            notes.append(f"Most objects share one bin. `compare --sizes {borders}` spreads them.")
        title = f"{breakdown.headline.name} by size"
        return self._differences(title, "size", breakdown.by_size, notes)

    def error_table(self) -> Grid:
        a, b = self.labels
        header = ["error", f"count, {a}", f"count, {b}", f"cost, {a}", f"cost, {b}", "difference"]
        lines = [
            [
                row["error"],
                str(row["count_a"]),
                str(row["count_b"]),
                f"{row['cost_a']:.2f}",
                f"{row['cost_b']:.2f}",
                _signed(row["cost_b"] - row["cost_a"]),
            ]
            for row in self._errors()
        ]
        score = "recall" if self.breakdown.proposals else "AP"
        notes = [
            f"Cost: the points of {score} at IoU 0.5 that mending these errors alone would gain.",
            f"A loose fit counts at IoU 0.5 but not at 0.75, and costs the {score} between them.",
        ]
        return Grid("By type of error", header, [lines], notes, range(1, len(header)))

    def confusion_matrix(self, most: int) -> ConfusionMatrix:
        """Of the `most` classes whose counts changed most. The rest are merged into one."""
        a, b = (mistakes.confusion for mistakes in self.breakdown.mistakes)
        assert a is not None
        assert b is not None
        totals = (a + b).sum(axis=0) + (a + b).sum(axis=1)
        changes = abs(b - a).sum(axis=0) + abs(b - a).sum(axis=1)
        used = np.flatnonzero(totals[:-1])
        ranked = used[np.lexsort((-totals[used], -changes[used]))]
        groups = [[label] for label in sorted(ranked[:most])]
        names = [str(self.breakdown.truth.classes[label]) for [label] in groups]
        if len(ranked) > most:
            groups.append(ranked[most:].tolist())
            names.append("(others)")
        groups.append([len(a) - 1])
        names.append("(background)")
        merged = [
            np.array(
                [[matrix[np.ix_(rows, columns)].sum() for columns in groups] for rows in groups]
            )
            for matrix in (a, b)
        ]
        return ConfusionMatrix(names, *merged)

    def confusion_table(self, most: int) -> Grid:
        names, a, b = self.confusion_matrix(most)
        lines = [
            [name, *map(_count_and_change, row_a.tolist(), row_b.tolist(), strict=True)]
            for name, row_a, row_b in zip(names, a, b, strict=True)
        ]
        notes = [
            "Objects in rows and detections in columns, matched at IoU 0.5: the count for "
            f"{self.labels[1]}, and in brackets how it differs from that for {self.labels[0]}.",
            self._counted_boxes(),
        ]
        return Grid("Confusion matrix", ["", *names], [lines], notes, range(1, len(names) + 1))

    def image_table(self) -> Grid:
        a, b = self.labels
        lines = [
            [
                row["image"],
                f"{row['errors_a']:.1f}",
                f"{row['errors_b']:.1f}",
                f"{row['errors_b'] - row['errors_a']:+.1f}",
                row["picture"],
            ]
            for row in self.changed_images().values()
        ]
        errors = "missed objects" if self.breakdown.proposals else "missed objects and false boxes"
        notes = [
            f"Errors: {errors}, averaged over the IoU thresholds from 0.5 to 0.95.",
            f"Pictures show {a} on the left and {b} on the right, with the objects in white.",
            self._counted_boxes(),
        ]
        header = ["image", f"errors, {a}", f"errors, {b}", "difference", "picture"]
        return Grid("The images that changed most", header, [lines], notes, range(1, 4))

    def changed_images(self) -> dict[int, Record]:
        """By their position in the split."""
        truth = self.breakdown.truth
        a, b = self.breakdown.mistakes
        return {
            image: {
                "image": Path(truth.files[image]).name or str(truth.image_ids[image]),
                "errors_a": float(a.by_image[image]),
                "errors_b": float(b.by_image[image]),
                "picture": f"moved-{rank}.jpg",
            }
            for rank, image in enumerate(self.breakdown.changed_images(MOST_IMAGES), start=1)
        }

    def as_json(self) -> Record:
        breakdown = self.breakdown
        headline = _record(breakdown.headline)
        return {
            "data": self.data,
            "images": len(breakdown.truth),
            "metric": headline.pop("name"),
            **headline,
            "scores": [_record(row) for row in breakdown.overall],
            "by_class": [_record(row) for row in breakdown.by_class],
            "by_size": [_record(row) for row in breakdown.by_size],
            "by_error": list(self._errors()),
            "confusion": list(self._confusions()),
            "changed_images": list(self.changed_images().values()),
            "notes": self._all_notes(),
        }

    def _all_notes(self) -> list[str]:
        caps = caps_for(self.breakdown.truth).label()
        return [caps, *self.notes] if caps else list(self.notes)

    def _differences(
        self, title: str, kind: str, rows: Sequence[Difference], notes: Sequence[str]
    ) -> Grid:
        header = [kind, "objects", *self.labels, "difference"]
        lines = [
            [row.name, str(row.objects), _points(row.a), _points(row.b), _signed(row.change)]
            for row in rows
        ]
        if any(row.low is not None for row in rows):
            header += [f"{CONFIDENCE:.0%} interval", "verdict"]
            for line, row in zip(lines, rows, strict=True):
                line += ["", ""] if row.verdict is None else [_interval(row), row.verdict]
        return Grid(title, header, [lines], notes, range(1, 6))

    def _errors(self) -> Iterator[Record]:
        a, b = (mistakes.by_type for mistakes in self.breakdown.mistakes)
        for name in a:
            counts = {"count_a": a[name].number, "count_b": b[name].number}
            yield {"error": name, **counts, "cost_a": a[name].cost, "cost_b": b[name].cost}

    def _confusions(self) -> Iterator[Record]:
        """The cells that are not empty. None stands for background."""
        a, b = (mistakes.confusion for mistakes in self.breakdown.mistakes)
        if a is None or b is None:
            return
        names = [*self.breakdown.truth.classes.tolist(), None]
        for row, column in np.argwhere(a + b):
            counts = {"count_a": int(a[row, column]), "count_b": int(b[row, column])}
            yield {"object": names[row], "detected_as": names[column], **counts}

    def _counted_boxes(self) -> str:
        if self.breakdown.proposals:
            return "Each object's closest proposal is drawn."
        thresholds = [
            f"{mistakes.least_score:.3g} for {label}"
            for mistakes, label in zip(self.breakdown.mistakes, self.labels, strict=True)
        ]
        return f"Detections count from a score with about the best F1: {' and '.join(thresholds)}."


def _record(row: Difference) -> Record:
    return {
        "name": row.name,
        "objects": row.objects,
        "a": row.a,
        "b": row.b,
        "difference": row.change,
        "low": row.low,
        "high": row.high,
        "verdict": row.verdict,
    }


def _change(row: Difference) -> float:
    return row.change or 0.0


def _points(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.2f}"


def _signed(change: float | None) -> str:
    return "" if change is None else f"{change:+z.2f}"


def _interval(row: Difference) -> str:
    return f"{_signed(row.low)} to {_signed(row.high)}"


def _count_and_change(a: int, b: int) -> str:
    return str(b) if a == b else f"{b} ({b - a:+})"
