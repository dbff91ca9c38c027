"""A share of this machine, in which runs are done one after another."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from repro.errors import InputError, counted
from repro.runs import cluster
from repro.runs.environment import visible_gpus
from repro.runs.process import Process, finish, start, stopped_with_us
from repro.runs.progress import messages


class Slot:
    """It has one worker at a time. Another thread may `stop` it."""

    def __init__(self, cores: int | None = None, gpus: Sequence[str] = ()) -> None:
        """With no arguments, it is the whole machine."""
        self.cores = cores
        self.gpus = gpus
        self.is_stopped = False
        self._worker: Process | None = None
        self._starting = threading.Lock()

    @property
    def idle_worker(self) -> Process | None:
        """The worker of the last run, if it waits for another."""
        return self._worker if self._worker and self._worker.poll() is None else None

    def start(
        self, module: Sequence[str], first_run: Path, defaults: Mapping[str, str] = frozendict()
    ) -> Process:
        share = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        if self.cores:
            share["PYTHON_CPU_COUNT"] = str(self.cores)  # which sets the number of loader processes
            defaults = {"OMP_NUM_THREADS": str(self.cores), **defaults}
        with self._starting:
            self.raise_if_stopped()
            self._worker = start(module, first_run, defaults, share)
            return self._worker

    @contextmanager
    def working(self, worker: Process) -> Iterator[None]:
        """Around a run. A worker that `stop` has ended is not one that failed."""
        try:
            with stopped_with_us(worker):
                yield
        finally:
            self.raise_if_stopped()

    def stop(self) -> None:
        """Its worker saves a checkpoint and ends, and no other is started."""
        with self._starting:
            self.is_stopped = True
            if self._worker:
                self._worker.terminate()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise KeyboardInterrupt

    def close(self) -> None:
        if self._worker:
            finish(self._worker)


def share_out(jobs: int, device: str, ranks: int) -> list[Slot]:
    """The slots for `jobs` runs side by side, each of `ranks` ranks."""
    if jobs == 1:
        return [Slot()]
    if cluster.size() > 1:
        raise InputError("Under torchrun all ranks share each run, so leave out --jobs.")
    cores = max(1, (os.process_cpu_count() or 1) // jobs)
    if device != "cuda":
        return [Slot(cores) for _ in range(jobs)]

    gpus = visible_gpus()
    if jobs * ranks > len(gpus):
        shortage = f"{jobs} runs on {counted(ranks, 'GPU')} each, and PyTorch sees {len(gpus)}"
        if ranks > 1:
            raise InputError(f"There are too few GPUs for {shortage}. Lower --jobs or --nproc.")
        messages.print(f"Runs will share a GPU and its memory: there are {shortage}.")
    in_turn = gpus * jobs
    return [Slot(cores, in_turn[job * ranks : (job + 1) * ranks]) for job in range(jobs)]
