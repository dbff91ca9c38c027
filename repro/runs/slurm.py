"""What a command asks of Slurm. Slurm does the scheduling, and submitit the submitting."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

lazy import submitit

from repro.errors import InputError, unknown
from repro.files import digest
from repro.runs.process import search_path
from repro.settings.request import Request
from repro.settings.written import Slurm
lazy from repro.runs.slurm_job import Resumable

FOLDER = "slurm"  # in --out, for each job's script and output
TABLES = "tables"  # the last job's name, where another has its run's
_USUAL_MINUTES = 240
_FEWEST_MINUTES = 5  # Slurm may give its warning two minutes before the limit
_MOST_TIME_LIMITS = 100  # that one job may reach and be requeued after


class QueuedJob(NamedTuple):
    id: str
    state: str  # Slurm's word, such as PENDING


def job_settings(request: Request) -> Slurm:
    """The flags, over the recipe's `slurm` section. They are checked against the cluster."""
    if not all(map(shutil.which, ("sbatch", "srun", "sinfo", "squeue"))):
        raise InputError("--slurm needs Slurm's commands, such as sbatch. Run it on a login node.")
    in_recipe = request.catalog().custom.slurm
    partitions = _partitions()
    usual = next((name[:-1] for name in partitions if name.endswith("*")), None)
    settings = Slurm(
        partition=request.partition or in_recipe.partition or usual,
        account=request.account or in_recipe.account,
        minutes=request.job_minutes or in_recipe.minutes or _USUAL_MINUTES,
    )
    if not settings.partition:
        raise InputError("This cluster has no default partition. Name one with --partition.")
    known = [name.removesuffix("*") for name in partitions]
    for name in settings.partition.split(","):
        if name not in known:
            raise unknown("partition", name, known)
    if settings.account and not re.fullmatch(r"[\w.@:+-]+", settings.account):
        raise InputError(f"{settings.account!r} is not the name of a Slurm account.")
    if settings.minutes and settings.minutes < _FEWEST_MINUTES:
        raise InputError(f"A Slurm job needs a time limit of {_FEWEST_MINUTES} minutes or more.")
    return settings


def has_gpus(settings: Slurm) -> bool:
    return "gpu" in _ask("sinfo", "--format=%G", f"--partition={settings.partition}")


def queued_jobs(out: Path) -> dict[str, QueuedJob]:
    """The user's jobs for `out` that have not ended, by the name of their run."""
    if not (out / FOLDER).is_dir() or not shutil.which("squeue"):
        return {}
    prefix = _name_prefix(out)
    lines = (line.split(" ", 2) for line in _ask("squeue", "--me", "--format=%i %T %j").split("\n"))
    return {
        fields[2].removeprefix(prefix): QueuedJob(*fields[:2])
        for fields in lines
        if fields[-1].startswith(prefix)
    }


class Submitter:
    def __init__(self, out: Path, settings: Slurm) -> None:
        if not str(out).isprintable() or set(str(out)) & set("%\\"):
            raise InputError(
                f"Slurm cannot write to {str(out)!r}. Choose an --out with no %, backslash or "
                "line break."
            )
        self._out = out
        self._settings = settings

    def submit(
        self,
        name: str,
        work: Callable[[], None],
        *,
        cores: int,
        gpus: int = 0,
        after_success: Sequence[str] = (),
        after_end: Sequence[str] = (),
    ) -> str:
        """The new job's id. It waits for the jobs with the given ids."""
        conditions = [f"afterok:{job}" for job in after_success]
        conditions += [f"afterany:{job}" for job in after_end]
        # With `exec`, Python is the batch script, which is all that `B:` warns of the time limit.
        python = ["exec", "env", f"PYTHONPATH={search_path()}", sys.executable, "-P"]
        executor = submitit.SlurmExecutor(
            self._out / FOLDER, max_num_timeout=_MOST_TIME_LIMITS, python=shlex.join(python)
        )
        executor.update_parameters(
            job_name=_name_prefix(self._out) + name,
            partition=self._settings.partition,
            account=self._settings.account,
            time=self._settings.minutes,
            cpus_per_task=cores,
            gres=f"gpu:{gpus}" if gpus else None,
            dependency=",".join(conditions) or None,
            stderr_to_stdout=True,
            use_srun=False,
            additional_parameters={
                "signal": "B:USR2@60",
                "requeue": True,
                "kill-on-invalid-dep": "yes",  # or the last job would wait for it for ever
            },
        )
        try:
            return executor.submit(Resumable(work)).job_id
        except submitit.core.utils.FailedJobError as error:
            raise InputError(
                f"Slurm refused the job for {name}: {str(error).strip()}\n"
                "The same command submits only the jobs that are missing."
            ) from error


def _name_prefix(out: Path) -> str:
    """A job is found by its name, since Slurm uses an id again."""
    return f"fpn-{digest(str(out.resolve()))}-"


def _partitions() -> list[str]:
    """The default one ends in a star."""
    return _ask("sinfo", "--all", "--format=%P").split()


def _ask(*command: str) -> str:
    answer = subprocess.run([*command, "--noheader"], capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"Slurm does not answer: {answer.stderr.strip()}")
    return answer.stdout
