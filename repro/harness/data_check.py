"""Is my data sound? Everything that is wrong with it at once, and what it holds."""

from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repro.data.layouts import find_layout
from repro.data.problems import Problems
from repro.data.split import Split
from repro.data.survey import Survey
from repro.metrics.cautions import beyond_the_cap
from repro.metrics.coco import DETECTIONS_CAP
from repro.report.grid import Grid
from repro.settings.request import DataSource
lazy from repro.report.data_plots import write_data_plots


class DataCheck(NamedTuple):
    name: str
    splits: dict[str, Split]
    problems: Problems

    @property
    def classes(self) -> list[str]:
        return next((split.classes.tolist() for split in self.splits.values()), [])

    def as_json(self) -> dict[str, Any]:
        problems = [problem._asdict() for problem in self.problems.found]
        splits = {name: _counts(split) for name, split in self.splits.items()}
        return {"splits": splits, "classes": self.classes, "problems": problems}

    def as_grid(self) -> Grid:
        header = ["split", "images", "with objects", "boxes", "trainable", "crowds", "dropped"]
        lines = [[name, *map(str, _counts(split).values())] for name, split in self.splits.items()]
        problems = sorted(self.problems.found, key=lambda problem: problem.kind != "error")
        notes = [
            f"{one.kind.upper()} in {one.file}: {one.describe(20 if one.kind == 'error' else 3)}."
            for one in problems
        ]
        verdict = (
            "Correct the errors before training."
            if self.problems.errors
            else "The data can be used."
        )
        return Grid(
            f"{self.name}: {len(self.classes)} classes",
            header,
            [lines],
            [*notes, verdict],
            range(1, 7),
        )


def check_data(source: DataSource, *, images: bool, plots: Path | None) -> DataCheck:
    layout = find_layout(source)
    survey = Survey(layout, sorted(layout.splits, key=lambda name: name != layout.train))
    splits, checked, problems = dict(survey.splits), {}, survey.problems
    for name, split in splits.items():
        file = layout.splits[name].annotations
        if name == layout.val and layout.train in splits:
            train = splits[layout.train]
            survey.with_classes(name, train.classes.tolist(), train.class_ids.tolist())
        if images:
            checked[name] = survey.check_images(name, split, rescale=source.rescale, decode=True)
            splits[name] = split = checked[name].split
        survey.check_boxes(name, split)
        if name == layout.train and not split.trainable.any():
            problems.add(
                "error", file, "no training box: there are none, or all are crowds or empty", 1
            )
        what = f"images with more objects of a class than the {DETECTIONS_CAP} detections that AP counts"
        problems.add("warning", file, what, split.files[beyond_the_cap(split)].tolist())

    for first, second in combinations(splits, 2):
        files = splits[first].files
        shared = (
            survey.shared_images(checked[first], checked[second])
            if images
            else np.isin(files, splits[second].files)
        )
        problems.add(
            "warning",
            layout.splits[first].annotations,
            f"images also in {second}",
            files[shared].tolist(),
        )
    if plots and any(len(split.xywh) for split in splits.values()):
        write_data_plots(layout.name, splits, plots)
    return DataCheck(layout.name, splits, problems)


def _counts(split: Split) -> dict[str, int]:
    trainable, crowds = int(split.trainable.sum()), int(split.crowd.sum())
    return {
        "images": len(split),
        "images_with_objects": len(np.unique(split.images[split.trainable])),
        "boxes": len(split.xywh),
        "trainable": trainable,
        "crowds": crowds,
        "dropped": len(split.xywh) - trainable - crowds,
    }
