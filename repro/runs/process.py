"""Starts and stops the process of a worker."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from repro.backend.run_files import WORKER_OUTPUT
from repro.files import PACKAGE
from repro.runs.progress import messages

Process = subprocess.Popen[str]
STOPPING = "Stopping. The same command carries on from here."

# By default glibc gives each large tensor back to the kernel, and faults it in again on the next
# step. These keep it instead, in huge pages, and switch off the small-block caches that would
# fragment what is kept.
_MALLOC = ("mmap_max=0", f"trim_threshold={1 << 40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
_KEEP_FREED_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's numbers for the first two


def keep_freed_memory() -> None:
    """As a worker does, for a command that runs the network itself."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # never


def start(
    module: Sequence[str], first_run: Path, defaults: Mapping[str, str], forced: Mapping[str, str]
) -> Process:
    """`python -m MODULE...`. The user's environment wins over `defaults`, but not over `forced`."""
    with (first_run / WORKER_OUTPUT).open("a") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", *module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env={
                **_KEEP_FREED_MEMORY,
                **defaults,
                **os.environ,
                **forced,
                "PYTHONPATH": search_path(),
            },
            text=True,
            start_new_session=True,  # so that Ctrl-C reaches it only as one orderly request to stop
        )


def search_path() -> str:
    """Another process must import this very code, whatever lies in the current folder."""
    return os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))


@contextmanager
def stopped_with_us(worker: Process) -> Iterator[None]:
    try:
        yield
    except BaseException:
        worker.terminate()
        messages.print(STOPPING)
        finish(worker)
        raise


def finish(worker: Process) -> None:
    """Give it no more runs, and wait for its end."""
    assert worker.stdin is not None
    assert worker.stdout is not None
    if not worker.stdin.closed:  # or a second Ctrl-C has already cut the wait short
        worker.stdin.close()
        worker.stdout.read()
        worker.wait()
