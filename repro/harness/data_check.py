"""Is my data sound? Everything that is wrong with it at once, and what it holds."""

from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repro.data.box_checks import check_unseen_classes
from repro.data.layouts import find_layout
from repro.data.problems import MAX_EXAMPLES, Problem, Problems
from repro.data.split import Split
from repro.data.survey import Survey, shared_images
from repro.metrics.caps import caps_for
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
        errors_first = sorted(self.problems.found, key=lambda problem: problem.kind != "error")
        notes = [_as_note(problem) for problem in errors_first]
        for name, split in self.splits.items():
            if label := caps_for(split).label():
                notes.append(f"Scores on {name}: {label}")
        if self.problems.errors:
            notes.append("Correct the errors before training.")
        else:
            notes.append("The data can be used.")
        title = f"{self.name}: {len(self.classes)} classes"
        return Grid(title, header, [lines], notes, range(1, len(header)))


def check_data(source: DataSource, *, images: bool, plots: Path | None) -> DataCheck:
    layout = find_layout(source)
    survey = Survey(layout, sorted(layout.splits, key=lambda name: name != layout.train))
    problems = survey.problems
    splits: dict[str, Split] = {}
    files = {}  # of each split, less those that cannot be used
    for name, split in survey.splits.items():
        file = layout.splits[name].annotations
        files[name] = split.files
        if images:
            split, usable = survey.check_images(name, split, rescale=source.rescale, decode=True)
            files[name] = split.files[usable]
        splits[name] = split
        survey.check_boxes(name, split)
        if name == layout.train and not split.trainable.any():
            what = "no training box: there are none, or all are crowds or empty"
            problems.add("error", file, what, 1)
        if name == layout.val and layout.train in splits:
            train = splits[layout.train]
            val = survey.with_classes(name, train.classes.tolist(), train.class_ids.tolist())
            check_unseen_classes(train, val, file, problems)

    find_shared = shared_images if images else np.isin
    for first, second in combinations(splits, 2):
        shared = files[first][find_shared(files[first], files[second])]
        file = layout.splits[first].annotations
        problems.add("warning", file, f"images also in {second}", shared.tolist())
    if plots and any(len(split.xywh) for split in splits.values()):
        write_data_plots(layout.name, splits, plots)
    return DataCheck(layout.name, splits, problems)


def _as_note(problem: Problem) -> str:
    examples = MAX_EXAMPLES if problem.kind == "error" else 3
    return f"{problem.kind.upper()} in {problem.file}: {problem.describe(examples)}."


def _counts(split: Split) -> dict[str, int]:
    trainable = int(split.trainable.sum())
    crowds = int(split.crowd.sum())
    return {
        "images": len(split),
        "images_with_objects": len(np.unique(split.images[split.trainable])),
        "boxes": len(split.xywh),
        "trainable": trainable,
        "crowds": crowds,
        "dropped": len(split.xywh) - trainable - crowds,
    }
