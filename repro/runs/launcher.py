"""Has runs done in other processes, and shows their progress."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from repro.backend.run_files import OUTCOME, SPEC
from repro.backend.spec import RunSpec
from repro.errors import InputError
from repro.files import write_text
from repro.runs import cluster
from repro.runs.environment import obstacle_to_compiling
from repro.runs.outcome import Outcome, read_outcome
from repro.runs.process import Process, finish, stopped_with_us
from repro.runs.progress import progress_bar
from repro.runs.slot import Slot

type Progress = tuple[str, int, int]  # phase, done, total

_WORKER = "repro.runs.worker"


def run_all(specs: Sequence[RunSpec]) -> list[Outcome]:
    """Launch the runs, and raise the error of the first that fails."""
    outcomes = launch(specs)
    for spec, outcome in zip(specs, outcomes, strict=True):
        outcome.check(spec.label)
    return outcomes


def launch(specs: Sequence[RunSpec], slot: Slot | None = None) -> list[Outcome]:
    """Do the runs one after another in one process, or in one for each rank."""
    for spec in specs:
        prepare(spec)
    first = specs[0]
    # On a GPU, graphs and their memory would outlive a run.
    if slot and first.nproc == 1 and first.device == "cpu":
        return [_in_kept_worker(spec, slot) for spec in specs]

    slot = slot or Slot()
    worker = start_worker([str(spec.folder) for spec in specs], first.nproc, slot)
    with slot.working(worker):
        _show_progress(worker, specs)
        finish(worker)
    return [outcome_of(spec, worker) for spec in specs]


def prepare(spec: RunSpec) -> None:
    if spec.compiled and (obstacle := obstacle_to_compiling(spec.device)):
        raise InputError(f"This machine cannot compile: {obstacle}. Add --compile off.")
    store_spec(spec)
    (spec.folder / OUTCOME).unlink(missing_ok=True)


def outcome_of(spec: RunSpec, worker: Process) -> Outcome:
    """Once the worker has ended."""
    return read_outcome(spec.folder) or Outcome.of_dead_worker(worker.returncode, spec.folder)


def store_spec(spec: RunSpec) -> None:
    write_text(spec.folder / SPEC, spec.model_dump_json(indent=1) + "\n")


@contextmanager
def leading() -> Iterator[None]:
    """Around a whole command. Under torchrun, it lets the other ranks go at the end."""
    try:
        yield
    finally:
        if cluster.size() > 1:
            _tell_followers([])


def follow() -> None:
    """All that a rank other than the first does under torchrun."""
    for number in itertools.count():
        folders = json.loads(cluster.store("launches").get(str(number)))
        if not folders:
            return
        folder = Path(folders[0])
        worker = Slot().start([_WORKER, *folders], folder, {cluster.LAUNCH: str(number)})
        with stopped_with_us(worker):
            finish(worker)
        if worker.returncode:  # failing too makes torchrun end the ranks that wait for this one
            outcome = read_outcome(folder) if worker.returncode > 0 else None
            rank = int(os.environ["RANK"])
            (outcome or Outcome.of_dead_worker(worker.returncode, folder, rank)).check(folder.name)


def _in_kept_worker(spec: RunSpec, slot: Slot) -> Outcome:
    """One process does run after run, since starting one takes seconds. A failure is its last."""
    worker = slot.idle_worker or slot.start([_WORKER], spec.folder)
    with slot.working(worker):
        print(json.dumps(str(spec.folder)), file=worker.stdin, flush=True)
        _show_progress(worker, [spec])
        outcome = read_outcome(spec.folder)
        if not outcome or outcome.error:
            finish(worker)
    return outcome or Outcome.of_dead_worker(worker.returncode, spec.folder)


def start_worker(folders: list[str], ranks: int, slot: Slot) -> Process:
    first = Path(folders[0])
    if ranks == 1:
        return slot.start([_WORKER, *folders], first)
    if cluster.size() > 1:
        launch_number = str(_tell_followers(folders))
        return slot.start([_WORKER, *folders], first, {cluster.LAUNCH: launch_number})
    threads = max(1, (slot.cores or os.process_cpu_count() or 1) // ranks)
    module = ["repro.runs.torchrun", str(ranks), *folders]
    # torchrun would kill a rank that has not saved its checkpoint within 30 seconds.
    defaults = {"OMP_NUM_THREADS": str(threads), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}
    return slot.start(module, first, defaults)


def _tell_followers(folders: list[str]) -> int:
    launches = cluster.store("launches")
    number = launches.add("count", 1) - 1
    launches.set(str(number), json.dumps(folders))
    return number


def progress_of_run(worker: Process) -> Iterator[Progress]:
    """The worker's reports, up to the end of the run that it is doing."""
    assert worker.stdout is not None
    for line in itertools.takewhile(str.strip, worker.stdout):
        phase, done, total = line.split("\t")
        yield phase, int(done), int(total)


def _show_progress(worker: Process, specs: Sequence[RunSpec]) -> None:
    with progress_bar(f"{specs[0].label}: starting") as show:
        for spec in specs:
            for phase, done, total in progress_of_run(worker):
                show(f"{spec.label}: {phase}", done, total)
