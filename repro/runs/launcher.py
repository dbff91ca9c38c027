"""Runs jobs in a process of their own, and shows their progress."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from repro.errors import RunError
from repro.files import PACKAGE, write_text
from repro.runs import cluster
from repro.runs.job import JOB, OUTCOME, WORKER_OUTPUT, Job, Outcome, read_outcome
from repro.runs.progress import messages, progress_bar

# By default glibc gives each large tensor back to the kernel, and faults it in again on the next step. These
# keep it instead, in huge pages, and switch off the small-block caches that would fragment what is kept.
_MALLOC = ("mmap_max=0", f"trim_threshold={1 << 40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
_KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}


class Launch(NamedTuple):
    label: str
    job: Job
    folder: Path


def launch(launches: Sequence[Launch]) -> list[Outcome]:
    """Do the jobs one after another in one new process, or in one for each rank."""
    for _, job, folder in launches:
        write_text(folder / JOB, job.model_dump_json(indent=1) + "\n")
        (folder / OUTCOME).unlink(missing_ok=True)
    folders, nproc = [str(one.folder) for one in launches], launches[0].job.nproc
    if nproc > 1 and cluster.size() == 1:
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // nproc))}
        process = _process(["repro.runs.torchrun", str(nproc)], folders, threads)
    else:
        process = _process(["repro.runs.worker"], folders, _as_rank(_tell_followers(folders)) if nproc > 1 else {})
    with process as worker:
        _show_progress(worker, launches)
    return [read_outcome(one.folder) or Outcome.of_dead_worker(worker.returncode, one.folder) for one in launches]


@contextmanager
def scratch_folder(purpose: str) -> Iterator[Path]:
    """For jobs whose files are not kept. Several machines share the current folder, but not the temporary one."""
    folder = Path(tempfile.mkdtemp(prefix=f"fpn-repro-{purpose}-", dir="." if cluster.size() > 1 else None)).resolve()
    logs = {}
    try:
        yield folder
    except RunError:
        logs = {file: file.read_bytes() for file in folder.rglob(WORKER_OUTPUT)}  # the message may point to one
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        for file, content in logs.items():
            write_text(file, content.decode(errors="replace"))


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
        with _process(["repro.runs.worker"], folders, _as_rank(number)) as worker:
            pass
        if worker.returncode:  # failing too makes torchrun end the ranks that wait for this one
            folder = Path(folders[0])
            said = read_outcome(folder) if worker.returncode > 0 else None
            (said or Outcome.of_dead_worker(worker.returncode, folder, int(os.environ["RANK"]))).check(folder.name)


def _tell_followers(folders: list[str]) -> int:
    launches = cluster.store("launches")
    number = launches.add("count", 1) - 1
    launches.set(str(number), json.dumps(folders))
    return number


def _as_rank(number: int) -> dict[str, str]:
    return {cluster.LAUNCH: str(number)}


@contextmanager
def _process(module: list[str], folders: list[str], defaults: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    # The worker must import this very code, whatever lies in the current folder.
    command = [sys.executable, "-P", "-m", *module, *folders]
    search_path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    environment = _KEEP_FREED_MEMORY | defaults | dict(os.environ) | {"PYTHONPATH": search_path}
    with (Path(folders[0]) / WORKER_OUTPUT).open("a") as output:
        # In a session of its own, so that Ctrl-C reaches it only as one orderly request to stop.
        worker = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=output, env=environment, text=True, start_new_session=True
        )
    try:
        yield worker
        worker.communicate()
    except BaseException:
        worker.terminate()
        messages.print("Stopping. The same command carries on from here.")
        worker.communicate()
        raise


def _show_progress(worker: subprocess.Popen[str], launches: Sequence[Launch]) -> None:
    assert worker.stdout is not None
    with progress_bar(f"{launches[0].label}: starting") as show:
        for line in worker.stdout:
            number, phase, done, total = line.split("\t")
            show(f"{launches[int(number)].label}: {phase}", int(done), int(total))
