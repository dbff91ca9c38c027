"""Messages and progress, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(first: str) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of a description, how much is done, and the total."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    with progress.Progress(
        *columns, console=messages, transient=True, disable=not messages.is_terminal
    ) as bars:
        bar, shown_at = bars.add_task(first, total=None), 0.0

        def show(description: str, done: int, total: int) -> None:
            nonlocal shown_at
            [task] = bars.tasks
            if description != task.description:
                bars.reset(bar, description=description, total=total, completed=done)
                shown_at = 0.0
            bars.update(bar, completed=done)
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


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
