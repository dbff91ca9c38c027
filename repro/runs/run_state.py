"""How far each run in a folder has come, read from its files while it may still be going."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from repro.backend.run_files import RECORD, SPEC, VALIDATION
from repro.backend.spec import RunSpec
from repro.errors import InputError
from repro.runs import slurm
from repro.runs.estimate import seconds_per_step
from repro.runs.executor import finished_record, has_begun
from repro.runs.locks import COMMAND_LOCK, is_held
from repro.runs.record import read_log, read_record

type State = Literal["finished", "failed", "running", "queued", "stopped", "not started"]


class RunState(NamedTuple):
    spec: RunSpec
    state: State
    error: str | None
    job: slurm.QueuedJob | None
    log: list[dict[str, Any]]
    scores: dict[str, float | None]  # the final ones, or else those of the last validation
    scored_at: int | None  # the step

    @property
    def images_per_second(self) -> float | None:
        return self.spec.recipe.train.batch / seconds_per_step(self.log) if self.log else None

    @property
    def seconds_left(self) -> float | None:
        """Of training, once its pace is known."""
        if self.state == "finished":
            return 0
        if not self.log or self.state == "failed":
            return None
        return (self.spec.recipe.train.steps - len(self.log)) * seconds_per_step(self.log)


def run_states(folder: Path) -> tuple[list[RunState], list[str]]:
    """Of the kept runs in and under `folder`, and what could not be read."""
    states, problems = [], []
    files = sorted(file for file in folder.resolve().rglob(SPEC) if file.match("runs/*/*"))
    queues: dict[Path, dict[str, slurm.QueuedJob]] = {file.parents[2]: {} for file in files}
    for out in queues:
        try:
            queues[out] = slurm.queued_jobs(out)
        except InputError as error:
            problems.append(str(error))
    for file in files:
        try:
            states.append(_state_of(file.parent, queues[file.parents[2]].get(file.parent.name)))
        except InputError, OSError, ValueError:
            problems.append(f"{file.parent} is damaged, or is from another version of fpn-repro.")
    return states, problems


def _state_of(folder: Path, job: slurm.QueuedJob | None) -> RunState:
    # Another version may have had other fields, and the folder may have been moved.
    spec = RunSpec.model_validate_json((folder / SPEC).read_bytes(), extra="ignore")
    spec = spec.but(folder=folder)
    record, log = read_record(folder), read_log(folder)
    state: State
    if finished_record(spec):
        state = "finished"
    elif job:
        state = "running" if job.state == "RUNNING" else "queued"
    elif _is_in_use(folder):
        state = "running"
    elif record and record.status == "failed" and not _was_tried_again(folder):
        state = "failed"
    else:
        state = "stopped" if has_begun(folder) else "not started"

    scores: dict[str, Any] = {}
    scored_at = None
    if state == "finished" and record and record.summary:
        scores, scored_at = dict(record.summary.scores), spec.recipe.train.steps
    elif validations := read_log(folder, VALIDATION):
        scores = validations[-1]
        scored_at = scores.pop("step")
        scores.pop("images", None)
    error = record.error if record and state == "failed" else None
    return RunState(spec, state, error, job, log, scores, scored_at)


def _is_in_use(folder: Path) -> bool:
    try:
        return (folder / COMMAND_LOCK).exists() and is_held(folder / COMMAND_LOCK)
    except OSError:  # another user's folder
        return False


def _was_tried_again(folder: Path) -> bool:
    """Each attempt writes the spec, and only one that ends writes a record."""
    return (folder / SPEC).stat().st_mtime > (folder / RECORD).stat().st_mtime
