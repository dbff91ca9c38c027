"""Runs jobs in a process of their own, and shows their progress."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich import progress
from rich.console import Console
from rich.markup import escape

from repro.files import PACKAGE, write_text
from repro.runs.job import JOB, OUTCOME, WORKER_OUTPUT, Job, Outcome

# By default glibc gives each large tensor back to the kernel, and faults it in again on the next step. These
# keep it instead, in huge pages, and switch off the small-block caches that would fragment what is kept.
_MALLOC = ("mmap_max=0", f"trim_threshold={1 << 40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
_KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Launch(NamedTuple):
    label: str
    job: Job
    folder: Path


def launch(launches: Sequence[Launch]) -> list[Outcome]:
    """Do the jobs one after another in one new process."""
    for _, job, folder in launches:
        write_text(folder / JOB, job.model_dump_json(indent=1) + "\n")
        (folder / OUTCOME).unlink(missing_ok=True)
    # The worker must import this very code, whatever lies in the current folder.
    command = [sys.executable, "-P", "-m", "repro.runs.worker", *(str(one.folder) for one in launches)]
    search_path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    environment = _KEEP_FREED_MEMORY | dict(os.environ) | {"PYTHONPATH": search_path}
    with (launches[0].folder / WORKER_OUTPUT).open("a") as output:
        # In a session of its own, so that Ctrl-C reaches it only as one orderly request to stop.
        worker = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=output, env=environment, text=True, start_new_session=True
        )
    try:
        _show_progress(worker, launches)
    except BaseException:
        worker.terminate()
        messages.print("Stopping. The same command carries on from here.")
        raise
    finally:
        worker.communicate()
    return [_outcome(one.folder, worker.returncode) for one in launches]


def _show_progress(worker: subprocess.Popen[str], launches: Sequence[Launch]) -> None:
    assert worker.stdout is not None
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    with progress.Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal) as bars:
        bar, current, shown_at = bars.add_task(escape(f"{launches[0].label}: starting"), total=None), "", 0.0
        for line in worker.stdout:
            number, phase, done, total = line.split("\t")
            description = f"{launches[int(number)].label}: {phase}"
            if description != current:
                bars.reset(bar, description=escape(description), total=int(total), completed=int(done))
                current, shown_at = description, 0.0
            bars.update(bar, completed=int(done))
            [task] = bars.tasks
            # A log file gets a line every half minute instead of a bar.
            if not messages.is_terminal and (task.elapsed or 0) - shown_at >= 30 and task.time_remaining:
                messages.print(f"  {description} {done}/{int(total)}, {duration(task.time_remaining)} left")
                shown_at = task.elapsed or 0


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _outcome(folder: Path, status: int) -> Outcome:
    if (folder / OUTCOME).exists():
        return Outcome.model_validate_json((folder / OUTCOME).read_bytes())
    cause = "was killed, perhaps for lack of memory" if status == -9 else f"ended with status {status}"
    return Outcome(error=f"The worker {cause} (see {folder / WORKER_OUTPUT})", exit_status=1)
