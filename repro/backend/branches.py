"""Runs that differ by their length alone are the same until the shorter one first cuts its rate.

The shorter one leaves its state and log at that step, and a longer one starts from there.
"""

import shutil
from pathlib import Path

from repro.backend.run_files import CHECKPOINT, LOG
from repro.files import atomic


def leave_branch(branches: Path, run: Path, step: int) -> None:
    """`run` has just written the checkpoint of `step`. It replaces any earlier branch."""
    _copy_state(run, branches / str(step))
    for earlier in _steps_in(branches):
        if earlier < step:
            shutil.rmtree(branches / str(earlier))


def take_branch(branches: Path, run: Path, last_step: int) -> None:
    """Give `run` the checkpoint of the latest branch up to `last_step`, if there is one."""
    if steps := [step for step in _steps_in(branches) if step <= last_step]:
        _copy_state(branches / str(max(steps)), run)


def _steps_in(branches: Path) -> list[int]:
    return [int(file.parent.name) for file in branches.glob(f"*/{CHECKPOINT}")]


def _copy_state(source: Path, target: Path) -> None:
    for name in (LOG, CHECKPOINT):  # the checkpoint last, as it marks the copy as whole
        with atomic(target / name) as partial:
            shutil.copyfile(source / name, partial)
