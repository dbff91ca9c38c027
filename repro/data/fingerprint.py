"""Hashes of a data set's content, wherever it lies."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import numpy as np
import xxhash

from repro.data import cache
from repro.data.split import Array, Split

_FILES_PER_TASK = 64


def fingerprint(*splits: Split) -> str:
    """Of the annotations and of every byte of every image."""
    content = hashlib.sha256()
    for split in splits:
        content.update(_annotations(split))
        content.update("".join(content_hashes(split.files.tolist())).encode())
    return content.hexdigest()[:10]


def fingerprint_of_format_1(*splits: Split) -> str:
    """What gate references of format 1 hold. Of an image it covers the length and last 4 KiB."""
    content = hashlib.sha256()
    for split in splits:
        content.update(_annotations(split))
        for file in split.files.tolist():
            image = Path(file).read_bytes()
            content.update(len(image).to_bytes(8) + image[-4096:])
    return content.hexdigest()[:10]


def annotations_fingerprint(*splits: Split) -> str:
    """Of the annotations alone, whatever order an image's objects were listed in."""
    content = hashlib.sha256()
    for split in splits:
        columns = [split.images, split.xywh, split.labels, split.areas, split.crowd]
        objects = np.column_stack(columns)
        in_order = objects[np.lexsort(objects.T)]
        content.update(split.sizes.tobytes() + split.classes.tobytes() + in_order.tobytes())
    return content.hexdigest()[:10]


def content_hashes(files: Sequence[str]) -> list[str]:
    """Of each file. A file is read again only if its size or its times have changed."""
    if not files:
        return []
    cache_name = ["content hashes", str(Path(files[0]).parent)]
    stored = cache.load(cache_name, version="xxh3-128")
    known: dict[str, tuple[list[int], str]] = {}
    if stored:
        entries = zip(stored["stamps"].tolist(), stored["hashes"].tolist(), strict=True)
        known = dict(zip(stored["files"].tolist(), entries, strict=True))

    stamps = dict(zip(files, cache.stamps(files).tolist(), strict=True))
    stale = [file for file in stamps if file not in known or known[file][0] != stamps[file]]
    if stale:
        for file, content_hash in zip(stale, _read_and_hash(stale), strict=True):
            known[file] = stamps[file], content_hash
        all_stamps, all_hashes = zip(*known.values(), strict=True)
        columns = {"files": list(known), "stamps": all_stamps, "hashes": all_hashes}
        arrays: dict[str, Array] = {name: np.array(column) for name, column in columns.items()}
        cache.save(cache_name, "xxh3-128", arrays)
    return [known[file][1] for file in files]


def _read_and_hash(files: list[str]) -> list[str]:
    def hash_files(start: int) -> list[str]:
        chunk = files[start : start + _FILES_PER_TASK]
        return [xxhash.xxh3_128_hexdigest(Path(file).read_bytes()) for file in chunk]

    with ThreadPoolExecutor() as pool:
        chunks = pool.map(hash_files, range(0, len(files), _FILES_PER_TASK))
        return [content_hash for chunk in chunks for content_hash in chunk]


def _annotations(split: Split) -> bytes:
    arrays = [getattr(split, field.name) for field in fields(split) if field.name != "files"]
    return b"".join(array.tobytes() for array in arrays)
