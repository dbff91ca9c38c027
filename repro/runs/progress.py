"""Messages and progress, on standard error."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# A terminal has room for one live display, so runs side by side each get a line of it.
_bars = progress.Progress(
    progress.TextColumn("{task.description}", markup=False),
    progress.BarColumn(),
    progress.MofNCompleteColumn(),
    progress.TimeRemainingColumn(),
    progress.TextColumn("left"),
    console=messages,
    transient=True,
)
_changing_bars = threading.Lock()


@contextmanager
def progress_bar(first: str) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of a description, how much is done, and the total."""
    with _new_bar(first) as task:
        shown_at = 0.0

        def show(description: str, done: int, total: int) -> None:
            nonlocal shown_at
            if description != task.description:
                _bars.reset(task.id, description=description, total=total, completed=done)
                shown_at = 0.0
            _bars.update(task.id, completed=done)
            # A log file gets a line every half minute instead of a bar.
            if (
                not messages.is_terminal
                and (task.elapsed or 0) - shown_at >= 30
                and task.time_remaining
            ):
                messages.print(
                    f"  {description} {done}/{total}, {duration(task.time_remaining)} left"
                )
                shown_at = task.elapsed or 0

        yield show


@contextmanager
def _new_bar(description: str) -> Iterator[progress.Task]:
    with _changing_bars:
        if messages.is_terminal:
            _bars.live.start()
        _bars.add_task(description, total=None)
        task = _bars.tasks[-1]
    try:
        yield task
    finally:
        with _changing_bars:
            _bars.remove_task(task.id)
            if not _bars.tasks:
                _bars.live.stop()


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def disk_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
