"""Where do two implementations first differ? Both get the same weights, images and samples, and run their real
training and prediction code, in 64 bits so that a difference is one of function and not of rounding."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from repro.backend.interface import Trace
from repro.data.plan import Plan
from repro.errors import UnsupportedError, listing
from repro.harness.experiment import Experiment
from repro.report.finding import Finding
from repro.report.grid import Grid
from repro.runs.environment import choose_device, describe_environment
from repro.runs.implementations import implementation
from repro.runs.job import TRACE
from repro.runs.launcher import Launch, launch
from repro.runs.scratch import scratch_folder
from repro.settings.catalog import Catalog
from repro.settings.request import Request

TOLERANCE = 1e-4
STAGES = (
    *(
        "image",
        "C2",
        "C3",
        "C4",
        "C5",
        "P2",
        "P3",
        "P4",
        "P5",
        "P6",
        "anchors",
        "labels",
        "targets",
        "RPN losses",
    ),
    *(
        "proposals",
        "training proposals",
        "RoI labels",
        "RoI targets",
        "RoI levels",
        "pooled features",
    ),
    *("RoI losses", "detections", "gradients", "weights"),
)
EXACT = {"labels", "RoI labels", "RoI levels"}
BOX_SETS = {"proposals", "training proposals", "detections"}
# Three steps of two groups pass through warm-up, momentum, accumulation and a decay of the rate.
# An untrained head scores every class alike, so any score floor would leave no detection to compare.
_SETTINGS = (
    *(
        "train.steps=3",
        "train.batch=4",
        "train.warmup_steps=2",
        "train.decay_at=[0.67]",
        "train.rate=0.002",
    ),
    *("input.train_images=32", "input.val_images=2", "roi.score_floor=0"),
)


class Difference(NamedTuple):
    stage: str
    size: float  # the share of values that differ, for an exact stage; otherwise relative
    part: str  # the image or tensor that differs most

    @property
    def passed(self) -> bool:
        return self.size <= (0 if self.stage in EXACT else TOLERANCE)


class Parity(NamedTuple):
    row: str
    differences: list[Difference]
    skipped: str = ""  # why the baseline cannot express this row

    @property
    def first_failure(self) -> Difference | None:
        return next((difference for difference in self.differences if not difference.passed), None)

    @property
    def verdict(self) -> str:
        if self.skipped:
            return f"Ours only. {self.skipped}"
        return (
            f"First difference: {self.first_failure.stage}."
            if self.first_failure
            else "Every stage agrees."
        )

    def as_grid(self) -> Grid:
        lines = [
            [one.stage, f"{one.size:.1e}", f"DIFFERS ({one.part})" * (not one.passed)]
            for one in self.differences
        ]
        return Grid(f"Row {self.row}", ["stage", "difference", ""], [lines], [self.verdict], [1])

    def as_json(self) -> dict[str, Any]:
        return {
            "row": self.row,
            "skipped": self.skipped or None,
            "first_difference": self.first_failure and self.first_failure.stage,
            "stages": {
                one.stage: one.size if math.isfinite(one.size) else None for one in self.differences
            },
        }


def choose_rows(catalog: Catalog, names: Sequence[str]) -> list[str]:
    """`all` is every distinct network; a bare letter is a row of Table 1."""
    if list(names) != ["all"]:
        return [
            name if name in catalog.rows or f"1{name}" not in catalog.rows else f"1{name}"
            for name in names
        ]
    rows = [
        name
        for name in catalog.rows
        if catalog.recipe(name).backbone.depth != 101 or catalog.profile_name == "smoke"
    ]
    return list({catalog.recipe(name): name for name in reversed(rows)}.values())[::-1]


def report(request: Request, rows: Sequence[str]) -> Finding:
    results = check_parity(request, rows)
    failed = [
        f"row {one.row} first differs at {one.first_failure.stage}"
        for one in results
        if one.first_failure
    ]
    agreeing = listing([one.row for one in results if not one.skipped], 40) or "none"
    answer = (
        "; ".join(failed)
        or f"every stage agrees with MMDetection within {TOLERANCE:g} (rows: {agreeing})"
    )
    catalog = request.catalog()
    finding = Finding(
        topic="parity",
        answer=f"Recipe {catalog.recipe_name}, {catalog.profile_name} profile: {answer}.",
        passed=not failed,
        tables=[one.as_grid() for one in results],
        data=[one.as_json() for one in results],
        environment=describe_environment(choose_device(request.device, request.nproc)),
    )
    finding.save(
        request.out or Path("outputs/parity"),
        f"parity-{catalog.recipe_name}-{catalog.profile_name}",
    )
    return finding


def check_parity(request: Request, rows: Sequence[str]) -> list[Parity]:
    implementation("mmdet").check_installed()
    with scratch_folder("parity") as scratch:
        request = replace(
            request, overrides=[*_SETTINGS, *request.overrides], precision="fp64", out=scratch
        )
        experiment = Experiment(request, rows)
        return [_check_row(experiment, row) for row in rows]


def _check_row(experiment: Experiment, row: str) -> Parity:
    recipe, folder = experiment.catalog.recipe(row), experiment.out / row
    seed = max(
        range(8), key=lambda one: _kinds_of_flip(Plan(experiment.dataset.train, recipe, one))
    )
    proposals = folder if recipe.task == "fast" else None
    common: dict[str, Any] = {"proposals": proposals, "nproc": 1}
    try:
        theirs = experiment.job(
            "mmdet", "trace", recipe, seed, **common, replay=folder / "repro" / TRACE
        )
    except UnsupportedError as error:
        return Parity(row, [], skipped=str(error))
    ours = experiment.job("repro", "trace", recipe, seed, **common)
    if proposals:
        experiment.write_stand_in_proposals(recipe, folder)

    launches = [
        Launch(f"row {row}, {implementation(job.impl).title}", job, folder / job.impl)
        for job in (ours, theirs)
    ]
    for one, outcome in zip(launches, launch(launches), strict=True):
        outcome.check(one.label)
    files = [one.folder / TRACE for one in launches]
    differences = compare(*map(load_file, files))
    for file in files:
        file.unlink()  # hundreds of megabytes each
    return Parity(row, differences)


def _kinds_of_flip(plan: Plan) -> int:
    """Stages are compared on the first step, which should therefore hold both mirrored and plain images."""
    return len({view.flip for group in plan.groups(0) for view in group})


def compare(ours: Trace, theirs: Trace) -> list[Difference]:
    """The largest difference in each stage that either side recorded, in the order of the computation."""
    by_stage = defaultdict(list)
    for key in sorted(ours.keys() | theirs.keys()):
        stage, part = key.split("/", 1)
        size = (
            _difference(stage, ours[key], theirs[key])
            if key in ours and key in theirs
            else math.inf
        )
        by_stage[stage].append(Difference(stage, math.inf if math.isnan(size) else size, part))
    return [max(by_stage[stage], key=lambda one: one.size) for stage in STAGES if stage in by_stage]


def _difference(stage: str, ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if torch.equal(ours, theirs):
        return 0.0
    ours, theirs = ours.double(), theirs.double()
    if stage in EXACT:
        return (ours != theirs).double().mean().item()
    if stage in BOX_SETS:  # in any order: each box is set against its nearest on the other side
        scale = theirs.abs().amax(dim=0).clamp(min=1e-12)
        distance = torch.cdist(ours / scale, theirs / scale, p=math.inf)
        return torch.maximum(distance.amin(dim=0).max(), distance.amin(dim=1).max()).item()
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()
