"""Timed runs that take turns after every step, so that a change of the machine's pace hits all."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import zip_longest
from pathlib import Path

from repro.backend.spec import RunSpec
from repro.runs import launcher
from repro.runs.outcome import Outcome
from repro.runs.process import finish
from repro.runs.progress import progress_bar
from repro.runs.slot import Slot


def run_in_turns(specs: Sequence[RunSpec]) -> list[Outcome]:
    """Each has a process of its own, and only one of them works at a time."""
    outcomes: dict[Path, Outcome] = {}
    with ExitStack() as stack, progress_bar("Starting") as show:
        runs = [stack.enter_context(closing(_turns(spec, outcomes))) for spec in specs]
        for progress, *_ in zip_longest(*runs):
            if progress:
                show(*progress)
    return [outcomes[spec.folder] for spec in specs]


def _turns(spec: RunSpec, outcomes: dict[Path, Outcome]) -> Generator[launcher.Progress]:
    """The worker runs only while its next item is being asked for."""
    launcher.prepare(spec)
    worker = launcher.start_worker([str(spec.folder)], ranks=1, slot=Slot())
    assert worker.stdin is not None
    try:
        for progress in launcher.progress_of_run(worker):
            yield progress
            with suppress(
                BrokenPipeError
            ):  # it was killed while it waited, as its outcome will say
                os.write(worker.stdin.fileno(), b"\n")
    except BaseException:
        worker.kill()  # it has nothing to save
        raise
    finally:
        finish(worker)
    outcomes[spec.folder] = launcher.outcome_of(spec, worker)
    outcomes[spec.folder].check(spec.label)
