"""Workers on several ranks of this machine: `python -m repro.runs.torchrun RANKS FOLDER...`."""

import signal
import sys
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from repro.files import write_text
from repro.runs.job import OUTCOME, Outcome, read_outcome


def main(ranks: str, folders: list[str]) -> None:
    try:
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        run.main(
            [*options, "--no-python", sys.executable, "-P", "-m", "repro.runs.worker", *folders]
        )
    except ChildFailedError as error:
        # A rank that a signal ended could not say so itself. SIGTERM is how torchrun then ends the others.
        for rank, failure in error.failures.items():
            unfinished = [
                Path(one) for one in folders if not (said := read_outcome(Path(one))) or said.error
            ]
            if unfinished and failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                outcome = Outcome.of_dead_worker(failure.exitcode, unfinished[0], rank)
                write_text(unfinished[0] / OUTCOME, outcome.model_dump_json())
                break
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
