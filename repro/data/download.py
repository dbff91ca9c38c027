"""Fetches COCO 2017's archives: resumed, verified, and unpacked only inside their folder."""

import hashlib
import shutil
import urllib.request
import zipfile
from collections.abc import Callable, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from repro.errors import InputError, RunError
from repro.files import lock_on

# The bucket behind images.cocodataset.org, under the name that its certificate covers.
OFFICIAL = "https://s3.amazonaws.com/images.cocodataset.org"
_ATTEMPTS = 4  # in a row that bring nothing
Progress = Callable[[str, int, int], None]  # what, bytes done, bytes in all


class Archive(NamedTuple):
    path: str  # on the server
    size: int
    unpacked_size: int  # of what is taken from it, at most
    sha256: str
    members: str  # the start of the names that are taken from it


ARCHIVES = {
    "annotations": Archive(
        "annotations/annotations_trainval2017.zip",
        252_907_541,
        600_000_000,
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
        "annotations/instances_",
    ),
    "val2017": Archive(
        "zips/val2017.zip",
        815_585_330,
        900_000_000,
        "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
        "val2017/",
    ),
    "train2017": Archive(
        "zips/train2017.zip",
        19_336_861_798,
        20_500_000_000,
        "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
        "train2017/",
    ),
}


def download_coco(root: Path, names: Sequence[str], server: str, progress: Progress) -> None:
    """An archive that the user has put in `root` is used and kept. One that is fetched is removed
    once it is unpacked."""
    work = root / ".download"
    work.mkdir(parents=True, exist_ok=True)
    with lock_on(work / "lock"):
        pending = {
            name: ARCHIVES[name]
            for name in names
            if not (work / f"{name}.done").exists() or not (root / name).is_dir()
        }
        files = {}
        for name, archive in pending.items():
            users_file = root / PurePosixPath(archive.path).name
            files[name] = users_file if users_file.is_file() else work / users_file.name
        to_fetch = [archive.size - _size(files[name]) for name, archive in pending.items()]
        unpacked = sum(archive.unpacked_size for archive in pending.values())
        _check_space(root, unpacked + max(to_fetch, default=0))

        for name, archive in pending.items():
            file = files[name]
            is_ours = file.parent == work
            if is_ours:
                _fetch(f"{server.rstrip('/')}/{archive.path}", file, archive.size, progress)
            progress(f"checking {file.name}", 0, archive.size)
            _verify(file, archive, remove_if_wrong=is_ours)
            _unpack(file, archive, root, progress)
            (work / f"{name}.done").touch()
            if is_ours:
                file.unlink()


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _check_space(root: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(root).free):
        raise InputError(
            f"{root} has {free / 1e9:.1f} GB free, and the download needs {needed / 1e9:.1f} GB."
        )


def _fetch(url: str, file: Path, size: int, progress: Progress) -> None:
    failures = 0
    furthest = _size(file)
    cause = "the connection was closed"
    while _size(file) < size:
        if failures == _ATTEMPTS:
            raise RunError(
                f"Cannot download {url}: {cause}. The same command carries on from here. "
                f"Or fetch it some other way, and put it in {file.parent.parent}."
            )
        try:
            _fetch_the_rest(url, file, size, progress)
        except (OSError, HTTPException, ValueError) as error:
            cause = str(error)
        failures = 0 if _size(file) > furthest else failures + 1
        furthest = max(furthest, _size(file))


def _fetch_the_rest(url: str, file: Path, size: int, progress: Progress) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={_size(file)}-"})
    with urllib.request.urlopen(request, timeout=30) as response:
        resumes = response.status == HTTPStatus.PARTIAL_CONTENT
        with file.open("ab" if resumes else "wb") as output:
            while output.tell() < size and (block := response.read1(1 << 20)):
                output.write(block)
                progress(f"fetching {file.name}", output.tell(), size)


def _verify(file: Path, archive: Archive, *, remove_if_wrong: bool) -> None:
    with file.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() == archive.sha256:
            return
    if remove_if_wrong:
        file.unlink()
    advice = "It has been removed" if remove_if_wrong else "Move it away"
    raise RunError(f"{file} is not the official archive: its SHA-256 differs. {advice}; try again.")


def _unpack(file: Path, archive: Archive, root: Path, progress: Progress) -> None:
    with zipfile.ZipFile(file) as zipped:
        members = [
            member for member in zipped.infolist() if member.filename.startswith(archive.members)
        ]
        total = sum(member.file_size for member in members)
        escapes = any(".." in PurePosixPath(member.filename).parts for member in members)
        if total > archive.unpacked_size or escapes:
            raise RunError(f"{file} holds more than it should, or a path that leaves its folder.")
        staging = root / ".download" / "unpacking"
        done = 0
        for member in members:
            target = root / member.filename
            if not member.is_dir() and not target.exists():  # the user's files stay
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(zipped.extract(member, staging), target)
            done += member.file_size
            progress(f"unpacking {file.name}", done, total)
