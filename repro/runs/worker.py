"""The process that does runs, on every rank: `python -m repro.runs.worker FOLDER...`.

Given no folder, it reads them from standard input as lines of JSON. On standard output it reports
each run's progress, and then an empty line.
"""

import atexit
import gc
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from repro.collector import collector_paused

with collector_paused():
    import torch.distributed as dist

    from repro.backend import loader_process, ranks
    from repro.backend.run_files import OUTCOME, WORKER_OUTPUT
    from repro.files import write_text
    from repro.runs.busy_machine import give_way_when_busy
    from repro.runs.perform import perform


def main(folders: Iterable[Path]) -> None:
    loader_process.shield_forks()
    channel = os.dup(sys.stdout.fileno())  # whatever libraries print goes to the log instead

    def report(*fields: object) -> None:
        try:
            if ranks.rank() == 0:
                os.write(channel, ("\t".join(map(str, fields)) + "\n").encode())
        except BrokenPipeError:  # the launcher was killed
            raise SystemExit(1) from None

    give_way_when_busy()
    for number, folder in enumerate(folders):
        if number:
            gc.collect()  # the model of the run before
        with (folder / WORKER_OUTPUT).open("a") as output:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(output.fileno(), stream.fileno())
        outcome = perform(folder, report)
        file = folder / OUTCOME
        # The first rank to fail knows the cause. The others only notice that it has gone.
        if (outcome.error or ranks.rank() == 0) and not file.exists():
            write_text(file, outcome.model_dump_json())
        if outcome.lone_rank is not None:
            loader_process.end_loaders()
            os._exit(1)  # an orderly exit could wait for ever on the collectives that are pending
        report()
    _leave()


def _leave() -> None:
    """Exit without shutting Python down. That takes most of a second, and a thread of gloo that
    frees a tensor meanwhile aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
    atexit._run_exitfuncs()  # these end the processes of loaders and of the compiler
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(map(Path, sys.argv[1:] or map(json.loads, sys.stdin)))
