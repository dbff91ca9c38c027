"""Failures that reach the user as a message and an exit status, with no traceback."""

import difflib
from collections.abc import Iterable, Sequence


class ReproError(Exception):
    exit_status = 1


class InputError(ReproError):
    """A file, flag or setting that the user has to correct."""

    exit_status = 2


class UnsupportedError(InputError):
    """An implementation cannot express a recipe."""


class RunError(ReproError):
    """A run that started and could not finish."""


class DivergedError(RunError):
    """Training left the finite numbers. Every rank sees that at the same step."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest valid one."""
    choices = list(valid)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choices: {listing(choices, 40)}.")


def listing(items: Sequence[object], most: int = 5) -> str:
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
