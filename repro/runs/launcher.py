"""Has jobs done in other processes, and shows their progress."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from repro.files import write_text
from repro.runs import cluster
from repro.runs.job import JOB, OUTCOME, Job, Outcome, read_outcome
from repro.runs.process import Process, finish, start, stopped_with_us
from repro.runs.progress import progress_bar

_WORKER = "repro.runs.worker"


class Launch(NamedTuple):
    label: str
    job: Job
    folder: Path


class KeptWorker:
    """One process for job after job, since starting one takes seconds. A job that fails is its last."""

    def __init__(self) -> None:
        self._process: Process | None = None

    def close(self) -> None:
        if self._process:
            finish(self._process)

    def do(self, one: Launch) -> Outcome:
        if not self._process or self._process.poll() is not None:
            self._process = start([_WORKER], one.folder, {})
        with stopped_with_us(worker := self._process):
            print(json.dumps(str(one.folder)), file=worker.stdin, flush=True)
            _show_progress(worker, [one])
            if not (outcome := read_outcome(one.folder)) or outcome.error:
                finish(worker)
        return outcome or Outcome.of_dead_worker(worker.returncode, one.folder)


def launch(launches: Sequence[Launch], kept: KeptWorker | None = None) -> list[Outcome]:
    """Do the jobs one after another in one new process, or in one for each rank."""
    for _, job, folder in launches:
        write_text(folder / JOB, job.model_dump_json(indent=1) + "\n")
        (folder / OUTCOME).unlink(missing_ok=True)
    folders, first, nproc = (
        [str(one.folder) for one in launches],
        launches[0],
        launches[0].job.nproc,
    )
    if (
        kept and nproc == 1 and first.job.device == "cpu"
    ):  # on a GPU, graphs and their memory would outlive a job
        return [kept.do(one) for one in launches]
    if nproc > 1 and cluster.size() == 1:
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // nproc))}
        worker = start(["repro.runs.torchrun", str(nproc), *folders], first.folder, threads)
    else:
        worker = start(
            [_WORKER, *folders],
            first.folder,
            _as_rank(_tell_followers(folders)) if nproc > 1 else {},
        )
    with stopped_with_us(worker):
        _show_progress(worker, launches)
        finish(worker)
    return [
        read_outcome(one.folder) or Outcome.of_dead_worker(worker.returncode, one.folder)
        for one in launches
    ]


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
        if not (folders := json.loads(cluster.store("launches").get(str(number)))):
            return
        folder = Path(folders[0])
        with stopped_with_us(worker := start([_WORKER, *folders], folder, _as_rank(number))):
            finish(worker)
        if worker.returncode:  # failing too makes torchrun end the ranks that wait for this one
            said = read_outcome(folder) if worker.returncode > 0 else None
            (
                said or Outcome.of_dead_worker(worker.returncode, folder, int(os.environ["RANK"]))
            ).check(folder.name)


def _tell_followers(folders: list[str]) -> int:
    launches = cluster.store("launches")
    number = launches.add("count", 1) - 1
    launches.set(str(number), json.dumps(folders))
    return number


def _as_rank(number: int) -> dict[str, str]:
    return {cluster.LAUNCH: str(number)}


def _show_progress(worker: Process, launches: Sequence[Launch]) -> None:
    assert worker.stdout is not None
    with progress_bar(f"{launches[0].label}: starting") as show:
        for one in launches:
            for line in itertools.takewhile(str.strip, worker.stdout):
                phase, done, total = line.split("\t")
                show(f"{one.label}: {phase}", int(done), int(total))
