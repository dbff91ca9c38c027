"""Keeps two commands from working on one run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from repro.backend.run_files import WORKER_LOCK
from repro.backend.spec import RunSpec
from repro.files import lock_on
from repro.runs.progress import messages
from repro.runs.slot import Slot

COMMAND_LOCK = "lock"


def is_held(file: Path) -> bool:
    """Asking also clears an existence lock whose holder has died on this machine."""
    try:
        with lock_on(file).acquire(blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def working_on(spec: RunSpec, slot: Slot) -> Iterator[None]:
    spec.folder.mkdir(parents=True, exist_ok=True)
    with _acquired(spec, COMMAND_LOCK, slot):
        with _acquired(spec, WORKER_LOCK, slot):
            pass  # the worker takes it too, but could not say what it waits for
        try:
            yield
        finally:
            is_held(spec.folder / WORKER_LOCK)  # no other machine could clear a killed worker's


@contextmanager
def _acquired(spec: RunSpec, name: str, slot: Slot) -> Iterator[None]:
    lock = lock_on(spec.folder / name)
    with suppress(Timeout):
        lock.acquire(timeout=1)  # one that was only looked at is free again by then
    if not lock.is_locked:
        messages.print(
            f"Waiting for another command, which is working on {spec.label}. If that was killed "
            f"on another machine, delete {lock.lock_file}."
        )
        with suppress(Timeout):
            lock.acquire(cancel_check=lambda: slot.is_stopped)
    try:
        slot.raise_if_stopped()
        yield
    finally:
        lock.release()
