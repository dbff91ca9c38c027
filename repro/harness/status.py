"""How far have the runs in a folder come, and are the long ones on track?"""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from repro.errors import InputError
from repro.report.grid import Grid, points
from repro.report.published_losses import Beside, latest_beside_published, write_plot
from repro.runs.progress import duration
from repro.runs.run_state import RunState, run_states

PLOT = "losses-beside-published.png"


class Status(NamedTuple):
    runs: list[dict[str, Any]]  # what `--json` prints
    table: Grid
    problems: list[str]


def status(folder: Path) -> Status:
    runs, problems = run_states(folder)
    if not runs:
        raise InputError(" ".join([f"There is no run in or under {folder}.", *problems]))
    losses = [latest_beside_published(run) for run in runs]

    header = ["run", "state", "step", "images/s", "time left", "latest score"]
    lines = [_line(run) for run in runs]
    states = Counter(run.state for run in runs)
    notes = [", ".join(f"{count} {state}" for state, count in states.items()) + "."]
    notes += [f"{run.spec.label}: {run.error}" for run in runs if run.error]
    if any(losses):
        header.append("loss (published)")
        for line, loss in zip(lines, losses, strict=True):
            line.append(f"{loss.measured:.3f} ({loss.published:.3f})" if loss else "")
        try:
            write_plot(runs, folder / PLOT)
            notes.append(f"The losses beside published ones: {folder / PLOT}")
        except OSError as error:  # another user's folder
            problems.append(f"Cannot write {folder / PLOT}: {error.strerror}.")
    table = Grid(f"Runs in {folder}", header, [lines], notes, numbers=[2, 3, 4])
    return Status(list(map(_describe, runs, losses, strict=True)), table, problems)


def _describe(run: RunState, loss: Beside | None) -> dict[str, Any]:
    spec = run.spec
    return {
        "row": spec.row,
        "impl": spec.impl,
        "seed": spec.seed,
        "action": spec.action,
        "state": run.state,
        "step": len(run.log),
        "steps": spec.recipe.train.steps if spec.action == "train" else None,
        "images_per_s": run.images_per_second,
        "seconds_left": run.seconds_left,
        "scores": run.scores,
        "scored_at_step": run.scored_at,
        "loss": loss._asdict() if loss else None,
        "error": run.error,
        "job": run.job.id if run.job else None,
        "run": str(spec.folder),
    }


def _line(run: RunState) -> list[str]:
    spec = run.spec
    scores = ", ".join(f"{name} {points(score)}" for name, score in [*run.scores.items()][:2])
    if scores and run.state != "finished":
        scores += f" at step {run.scored_at}"
    return [
        spec.label,
        f"{run.state}, job {run.job.id}" if run.job else run.state,
        f"{len(run.log)}/{spec.recipe.train.steps}" if spec.action == "train" else "",
        f"{run.images_per_second:.1f}" if run.log else "",
        duration(run.seconds_left) if run.seconds_left else "",
        scores,
    ]
