"""Inside a Slurm job: its work stops in order when the job is preempted or out of time."""

import signal
import sys
from collections.abc import Callable

from submitit.helpers import Checkpointable, DelayedSubmission

from repro.errors import ReproError


class Resumable(Checkpointable):
    """Slurm requeues a job that it preempts, and submitit one that is about to run out of time."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work
        self.command = sys.argv  # for the run's record

    def __call__(self) -> None:
        sys.argv = self.command
        signal.signal(signal.SIGTERM, _stop)  # submitit would let it pass
        try:
            self.work()
        except KeyboardInterrupt:
            sys.exit(130)
        except ReproError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(error.exit_status)

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this, requeues the job and exits, which stops the work."""
        _let_the_worker_finish()
        return super().checkpoint()


def _stop(*_: object) -> None:
    _let_the_worker_finish()
    raise KeyboardInterrupt


def _let_the_worker_finish() -> None:
    """Slurm kills what is left once this process ends, so no later signal may hurry it."""
    for stop in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(stop, lambda *_: None)
