"""Keeps what was worked out from a large data set, for as long as its files are untouched."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from repro.data.split import Array
from repro.files import atomic, cache_folder, digest, source_digest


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
    """One version of each name is kept. The cache may be missing, damaged or read-only."""
    if not worthwhile:
        return compute()
    path, version = cache_folder() / "data" / f"{digest(name)}.npz", version + source_digest(Path(__file__).parent)
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path, allow_pickle=False) as stored:
        if stored["version"] == version:
            return {key: stored[key] for key in stored if key != "version"}
    arrays = compute()
    with suppress(OSError), atomic(path) as partial:
        np.savez(partial, version=version, allow_pickle=False, **arrays)
    return arrays
