"""Keeps a worker's threads from spinning while other processes want the cores.

Between two operators, PyTorch's threads spin for some milliseconds instead of sleeping. That is
quicker on an idle machine, but on a busy one they spin away the turn of the thread that they wait
for. GNU OpenMP fixes that time at start-up, with one exception that its manual gives under
GOMP_SPINCOUNT: it hardly spins while it has more threads than cores. So a second, idle team of
threads is kept for as long as the machine is busy. No result depends on this.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_SECONDS_BETWEEN_LOOKS = 0.25
# Seconds that the threads waited for a core, for each second
_BUSY = 0.15
_IDLE = 0.05
_ENOUGH_FOR_A_TEAM = 1 << 17  # values; PyTorch gives fewer to one thread


def give_way_when_busy() -> None:
    """For the rest of this process. It does nothing on one thread, or on another system."""
    if torch.get_num_threads() > 1 and Path("/proc/self/schedstat").exists():
        threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    while True:
        while _share_of_waiting() < _BUSY:
            pass
        team = threading.Thread(target=_hold_a_team_until_idle, daemon=True)
        team.start()
        team.join()


def _hold_a_team_until_idle() -> None:
    """OpenMP keeps a thread's team until that thread ends."""
    torch.ones(_ENOUGH_FOR_A_TEAM).add_(1)
    while _share_of_waiting() > _IDLE:
        pass


def _share_of_waiting() -> float:
    before = _seconds_waited()
    time.sleep(_SECONDS_BETWEEN_LOOKS)
    waited = sum(
        seconds - before.get(thread, seconds) for thread, seconds in _seconds_waited().items()
    )
    return waited / _SECONDS_BETWEEN_LOOKS


def _seconds_waited() -> dict[Path, float]:
    """By each thread of this process, as Linux's scheduler counts it."""
    waited = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            waited[file] = int(file.read_text().split()[1]) / 1e9
    return waited
