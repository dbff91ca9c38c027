"""Keeps what was worked out from a large data set, for as long as its files are untouched."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from repro.data.split import Array
from repro.files import atomic, cache_folder, digest, file_digest


def stamps(files: Iterable[str | Path]) -> Array:
    """[files, 3] Numbers that any edit of a file changes; zeros where there is no such file."""

    def stamp(file: str | Path) -> tuple[int, int, int]:
        try:
            status = os.stat(file)  # noqa: PTH116  (a Path for each of 100,000 files would double the time)
        except OSError, ValueError:
            return 0, 0, 0
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return np.array([stamp(file) for file in files], dtype=np.int64).reshape(-1, 3)


def cached(
    name: object, version: str, compute: Callable[[], dict[str, Array]], *, worthwhile: bool
) -> dict[str, Array]:
    """What `compute` gives, for as long as `version` and the code of this package stay the same."""
    if not worthwhile:
        return compute()
    sources = sorted(Path(__file__).parent.glob("*.py"))
    version += digest([file_digest(source) for source in sources])
    arrays = load(name, version)
    if arrays is None:
        arrays = compute()
        save(name, version, arrays)
    return arrays


def load(name: object, version: str) -> dict[str, Array] | None:
    """None if the entry is missing, damaged or of another version."""
    unreadable = suppress(OSError, ValueError, KeyError, EOFError, BadZipFile)
    with unreadable, np.load(_file(name), allow_pickle=False) as stored:
        if stored["version"] == version:
            return {key: stored[key] for key in stored if key != "version"}
    return None


def save(name: object, version: str, arrays: dict[str, Array]) -> None:
    """One version of each name is kept. The cache may be read-only."""
    with suppress(OSError), atomic(_file(name)) as partial:
        np.savez(partial, version=version, allow_pickle=False, **arrays)


def _file(name: object) -> Path:
    return cache_folder() / "data" / f"{digest(name)}.npz"
