"""Workers on several ranks of this machine: `python -m repro.runs.torchrun RANKS FOLDER...`."""

import signal
import sys
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from repro.backend.run_files import OUTCOME
from repro.files import write_text
from repro.runs.outcome import Outcome, read_outcome


def main(ranks: str, folders: list[str]) -> None:
    try:
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        run.main(
            [*options, "--no-python", sys.executable, "-P", "-m", "repro.runs.worker", *folders]
        )
    except ChildFailedError as error:
        # A rank that a signal ended could not say so itself. torchrun ends the rest with SIGTERM.
        killed = {
            rank: failure.exitcode
            for rank, failure in error.failures.items()
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM
        }
        unfinished = [folder for folder in map(Path, folders) if not _has_succeeded(folder)]
        if killed and unfinished:
            rank, status = next(iter(killed.items()))
            outcome = Outcome.of_dead_worker(status, unfinished[0], rank)
            write_text(unfinished[0] / OUTCOME, outcome.model_dump_json())
        sys.exit(1)


def _has_succeeded(folder: Path) -> bool:
    outcome = read_outcome(folder)
    return outcome is not None and not outcome.error


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
