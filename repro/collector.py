"""Keeps Python's cycle collector from searching in vain."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making a million objects that all stay alive.

    Searching them takes a fifth of importing PyTorch, and of reading an annotation file.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
