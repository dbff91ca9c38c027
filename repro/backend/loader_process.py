"""A scheduler sends SIGTERM to every process of a job. Those that load images must outlive it,
or the step in progress could not end with a checkpoint.

They inherit it as a blocked signal. Ignoring it would not do, since PyTorch installs a handler in
each of them, and would leave out the fork server, with which they end.
"""

import atexit
import multiprocessing.util
import os
import signal
from collections.abc import Iterable, Iterator
from functools import partial

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")  # Windows cannot, and sends no SIGTERM


def start_shielded[Item](loader: Iterable[Item]) -> Iterator[Item]:
    """The loader's iterator, whose making starts its processes."""
    if not _CAN_BLOCK:
        return iter(loader)
    usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)


def shield_forks() -> None:
    """For loaders that a library starts out of our sight, as MMEngine does by forking."""
    if _CAN_BLOCK:
        block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
        os.register_at_fork(after_in_child=block)


@atexit.register  # runs before the exit function of multiprocessing.util, imported above
def end_loaders() -> None:
    """At exit, multiprocessing would send them SIGTERM and then wait for ever."""
    loaders = [child for child in multiprocessing.active_children() if child.daemon]
    if loaders and _CAN_BLOCK:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch's handler would raise an error
        for loader in loaders:
            loader.kill()
