"""Where files live, and how they are read and written safely."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
lazy from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from repro.errors import InputError

PACKAGE = Path(__file__).parent
# A wheel has configs/ and the published numbers inside the package, and a checkout beside it.
RESOURCES = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
MAX_JSON_BYTES = 2 << 30
_NO_FLOCK = (errno.ENOLCK, errno.EOPNOTSUPP, 524)  # the last is the kernel's own ENOTSUPP


def cache_folder() -> Path:
    return Path(os.environ.get("FPN_REPRO_CACHE") or platformdirs.user_cache_dir("fpn-repro"))


def read_limited(path: Path, max_bytes: int) -> bytes:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_limited(path, MAX_JSON_BYTES))
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a COCO file.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def refuse_newer_format(content: Any, known: int, path: Path) -> Any:
    if isinstance(content, dict) and content.get("format") in range(known + 1, 1000):
        raise InputError(f"{path} was written by a newer fpn-repro. Upgrade to open it.")
    return content


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        if (
            partial.stat().st_mode != usual_mode
        ):  # safetensors renames a private temporary file to this name
            partial.chmod(usual_mode)
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lock_on(file: Path) -> BaseFileLock:
    """Where the file system has no `flock`, the lock is the file's existence.

    filelock does that by itself only for ENOSYS, which Lustre answers. NFS has other answers.
    """
    probe = FileLock(file.with_name("probe.lock"))
    try:
        with suppress(Timeout), probe.acquire(blocking=False):
            pass
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return SoftFileLock(file)
    return FileLock(file)


def remove_partial_files(folder: Path) -> None:
    """What a killed writer left. Call it only while holding the folder's lock."""
    for partial in (
        *folder.glob(".partial-*"),
        *folder.glob(".tmp??????"),
    ):  # ours, and those of safetensors
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
