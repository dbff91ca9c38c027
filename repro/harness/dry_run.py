"""Which runs a command needs, which of them exist, and the time and disk for the rest."""

from typing import Any, NamedTuple

from repro.backend.spec import RunSpec
from repro.harness.reproduce import Study
from repro.report.grid import Grid
from repro.runs import estimate
from repro.runs.executor import Executor, finished_record, runs_to_do
from repro.runs.planner import Planner
from repro.runs.progress import disk_size, duration
from repro.runs.record import read_log


class Preview(NamedTuple):
    runs: list[dict[str, Any]]  # what `--json` prints
    table: Grid


def preview(study: Study) -> Preview:
    """It refuses what the command itself would refuse, and trains nothing."""
    planner = study.planner
    Executor(planner).announce(study.specs)
    pending = runs_to_do(study.specs)
    # What a finished run was built on is not made again if it has been deleted.
    every = {run.folder: run for spec in study.specs for run in spec.with_needs()}.values()
    specs = [spec for spec in every if spec in pending or finished_record(spec)]
    runs = [_describe(planner, spec) for spec in specs]

    header = ["run", "state", "steps", "epochs", "time left", "disk"]
    lines = [_line(spec, run) for spec, run in zip(specs, runs, strict=True)]
    notes = _totals(planner, pending) if pending else ["Every run has finished."]
    return Preview(runs, Grid("Dry run: nothing was trained", header, [lines], notes, [2, 3, 4, 5]))


def _describe(planner: Planner, spec: RunSpec) -> dict[str, Any]:
    is_finished = finished_record(spec) is not None
    train, trains = spec.recipe.train, spec.action == "train"
    steps_done = len(read_log(spec.folder))
    time = None if is_finished else estimate.time_left(planner, spec)
    return {
        "row": spec.row,
        "impl": spec.impl,
        "seed": spec.seed,
        "action": spec.action,
        "state": "finished" if is_finished else "begun" if steps_done else "to do",
        "step": steps_done,
        "steps": train.steps if trains else None,
        "epochs": train.epochs_over(len(planner.dataset.train)) if trains else None,
        "seconds": time.seconds if time else 0,
        "seconds_basis": time.basis if time else None,
        "bytes": 0 if is_finished else estimate.bytes_kept(planner, spec),
        "run": str(spec.folder),
        "needs": [str(needed.folder) for needed in spec.needs],
    }


def _line(spec: RunSpec, run: dict[str, Any]) -> list[str]:
    length = [f"{run['steps']:,}", f"{run['epochs']:.3g}"] if run["steps"] else ["", ""]
    cost = [duration(run["seconds"]), disk_size(run["bytes"])] if run["bytes"] else ["", ""]
    return [spec.label, run["state"], *length, *cost]


def _totals(planner: Planner, pending: list[RunSpec]) -> list[str]:
    time = estimate.total_time(planner, pending)
    kept = sum(estimate.bytes_kept(planner, spec) for spec in pending)
    checkpoint = 2 * max(map(estimate.model_bytes, pending))  # the weights and their momentum
    notes = [
        f"Projected: {duration(time.seconds)} {time.basis}, one run after another.",
        f"Projected disk: {disk_size(kept)}, and up to {disk_size(checkpoint)} for the checkpoint "
        "of each run in progress.",
    ]
    if features := planner.features.expected_bytes(pending):
        notes.append(f"Cached features take {disk_size(features)} more.")
    if planner.device != "cpu":
        notes.append("`fpn-repro throughput` measures the pace of your own GPUs.")
    return notes
