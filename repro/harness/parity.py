"""Where do two implementations first differ?

Both get the same weights, images and samples, and run their real training and prediction code. They
do so in 64 bits, so that a difference is one of function and not of rounding.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from repro.backend.run_files import TRACE
from repro.backend.spec import Precision, RunSpec
from repro.data.plan import Plan
from repro.errors import UnsupportedError, listing
from repro.metrics.stages import TOLERANCE, Difference, compare
from repro.report.finding import Finding
from repro.report.grid import Grid
from repro.runs.environment import choose_device, describe_environment
from repro.runs.implementations import BASELINE, OURS, implementation
from repro.runs.launcher import run_all
from repro.runs.planner import Planner
from repro.runs.scratch import scratch_folder
from repro.settings.catalog import Catalog
from repro.settings.recipe import Recipe
from repro.settings.request import Request

_SETTINGS = (
    # Three steps of two groups pass through warm-up, momentum, accumulation and a cut of the rate.
    "train.steps=3",
    "train.batch=4",
    "train.warmup_steps=2",
    "train.decay_at=[0.67]",
    "train.rate=0.002",
    "input.train_images=32",
    "input.val_images=2",
    # An untrained head scores every class alike, so any floor would leave no detection to compare.
    "roi.score_floor=0",
)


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
        if self.first_failure:
            return f"First difference: {self.first_failure.stage}."
        return "Every stage agrees."

    def as_grid(self) -> Grid:
        lines = []
        for difference in self.differences:
            remark = "" if difference.passed else f"DIFFERS ({difference.part})"
            lines.append([difference.stage, f"{difference.size:.1e}", remark])
        return Grid(f"Row {self.row}", ["stage", "difference", ""], [lines], [self.verdict], [1])

    def as_json(self) -> dict[str, Any]:
        sizes = {
            stage: size if math.isfinite(size) else None for stage, size, _ in self.differences
        }
        return {
            "row": self.row,
            "skipped": self.skipped or None,
            "first_difference": self.first_failure and self.first_failure.stage,
            "stages": sizes,
        }


def choose_rows(catalog: Catalog, names: Sequence[str]) -> list[str]:
    """`all` is every distinct network, and a bare letter is a row of Table 1."""
    if list(names) != ["all"]:
        in_table_1 = {name for name in names if f"1{name}" in catalog.rows} - catalog.rows.keys()
        return [f"1{name}" if name in in_table_1 else name for name in names]
    first_row_of: dict[Recipe, str] = {}
    for name in catalog.rows:
        recipe = catalog.recipe(name)
        if recipe.backbone.depth != 101 or catalog.profile_name == "smoke":
            first_row_of.setdefault(recipe, name)
    return list(first_row_of.values())


def report(request: Request, rows: Sequence[str]) -> Finding:
    results = check_parity(request, rows)
    failures = [
        f"row {result.row} first differs at {result.first_failure.stage}"
        for result in results
        if result.first_failure
    ]
    compared = listing([result.row for result in results if not result.skipped], 40) or "none"
    agreement = f"every stage agrees with MMDetection within {TOLERANCE:g} (rows: {compared})"
    catalog = request.catalog()
    recipe, profile = catalog.recipe_name, catalog.profile_name
    finding = Finding(
        topic="parity",
        answer=f"Recipe {recipe}, {profile} profile: {'; '.join(failures) or agreement}.",
        passed=not failures,
        tables=[result.as_grid() for result in results],
        data=[result.as_json() for result in results],
        environment=describe_environment(choose_device(request.device)),
    )
    finding.save(request.out or Path("outputs/parity"), f"parity-{recipe}-{profile}")
    return finding


def check_parity(
    request: Request, rows: Sequence[str], precision: Precision = "fp64"
) -> list[Parity]:
    implementation(BASELINE).check_installed()
    with scratch_folder("parity") as scratch:
        overrides = [*_SETTINGS, *request.overrides]
        planner = Planner(replace(request, overrides=overrides, out=scratch), rows)
        return [_check_row(planner, row, precision) for row in rows]


def _check_row(planner: Planner, row: str, precision: Precision) -> Parity:
    recipe = planner.recipe(row)
    folder = planner.out / row
    # Stages are compared on the first step, which should therefore hold mirrored and plain images.
    seed = max(range(8), key=lambda seed: _kinds_of_flip(Plan(planner.dataset.train, recipe, seed)))

    def spec_of(impl: str) -> RunSpec:
        return planner.spec(
            impl,
            "trace",
            recipe,
            folder / impl,
            label=f"row {row}, {implementation(impl).title}",
            seed=seed,
            precision=precision,
            nproc=1,
            proposals=folder if recipe.task == "fast" else None,
        )

    ours = spec_of(OURS)
    try:
        theirs = spec_of(BASELINE).but(replay=ours.folder / TRACE)
    except UnsupportedError as error:
        return Parity(row, [], skipped=str(error))
    if ours.proposals:
        planner.write_stand_in_proposals(recipe, folder)
    run_all([ours, theirs])

    files = ours.folder / TRACE, theirs.folder / TRACE
    differences = compare(*map(load_file, files))
    for file in files:
        file.unlink()  # hundreds of megabytes each
    return Parity(row, differences)


def _kinds_of_flip(plan: Plan) -> int:
    return len({view.flip for group in plan.groups(0) for view in group})
