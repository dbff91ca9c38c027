"""A worker's last word about a run."""

import signal
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from repro.backend.run_files import OUTCOME, WORKER_OUTPUT
from repro.errors import InputError, RunError


class Outcome(BaseModel, frozen=True):
    error: str | None = None
    exit_status: int = 0
    lone_rank: int | None = None  # the rank that failed while others may have gone on
    environment: dict[str, str] = {}
    measured: dict[str, float] = {}

    @classmethod
    def of_dead_worker(cls, status: int, folder: Path, rank: int | None = None) -> Self:
        cause = f"ended with status {status}"
        if status < 0:
            cause = f"was ended by {signal.Signals(-status).name}"
        if status == -signal.SIGKILL:
            cause += ", perhaps for lack of memory"
        error = f"The worker {cause} (see {folder / WORKER_OUTPUT})"
        return cls(error=error, exit_status=1, lone_rank=rank)

    def check(self, label: str) -> None:
        """Raise the error, if there was one."""
        if not self.error:
            return
        where = label if self.lone_rank is None else f"{label}, rank {self.lone_rank}"
        kind = InputError if self.exit_status == InputError.exit_status else RunError
        raise kind(f"{where}: {self.error}")


def read_outcome(folder: Path) -> Outcome | None:
    file = folder / OUTCOME
    return Outcome.model_validate_json(file.read_bytes()) if file.exists() else None
