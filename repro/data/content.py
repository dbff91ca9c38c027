"""The content of a user's annotation or result file, however it was compressed and encoded."""

import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
lazy import zipfile
lazy from compression import bz2, gzip, lzma, zlib, zstd

from repro.errors import InputError
from repro.files import MAX_JSON_BYTES, read_limited

MAX_TEXT_BYTES = 64 << 20  # of an XML file, a label file or a list


def read_unpacked(path: Path) -> bytes:
    """The file's first bytes tell whether it is compressed, whatever its name."""
    content = read_limited(path, MAX_JSON_BYTES)
    return _unpacked(content, path) if content.startswith(tuple(_SIGNATURES)) else content


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a COCO file.") from error
    except UnicodeDecodeError as error:
        raise _wrong_encoding(path) from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def read_lines(path: Path) -> list[str]:
    """Each without the spaces around it."""
    content = read_limited(path, MAX_TEXT_BYTES)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise _wrong_encoding(path) from error
    return [line.strip() for line in text.splitlines()]


def read_entries(path: Path) -> list[str]:
    """The lines that are neither empty nor comments."""
    return [line for line in read_lines(path) if line and not line.startswith("#")]


def parse_number(text: str) -> float:
    """Tools write a decimal comma where the system's language has one. Raises ValueError."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text.strip()):
        raise ValueError(f"the comma in {text} may mark decimals or thousands")
    number = float(text.replace(",", "."))
    if not abs(number) < 1e15:
        raise ValueError(f"{text} is not a finite number")
    return number


def _wrong_encoding(path: Path) -> InputError:
    return InputError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")


def _unpacked(packed: bytes, path: Path) -> bytes:
    [opener] = [opener for start, opener in _SIGNATURES.items() if packed.startswith(start)]
    try:
        with opener(io.BytesIO(packed)) as file:
            content: bytes = file.read(MAX_JSON_BYTES + 1)
    except (
        OSError,
        EOFError,
        RuntimeError,  # a zip with a password, or of an unknown method
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        zstd.ZstdError,
    ) as error:
        raise InputError(f"Cannot unpack {path}: {error}.") from error
    if len(content) > MAX_JSON_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    return content


def _open_zipped_json(packed: io.BytesIO) -> Any:
    archive = zipfile.ZipFile(packed)
    names = [
        name
        for name in archive.namelist()
        if name.lower().endswith(".json") and not name.startswith("__MACOSX/")
    ]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} JSON files, where one is needed")
    return archive.open(names[0])


# As functions, so that the lazy imports wait for a file that needs them.
_SIGNATURES: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"\x1f\x8b": lambda packed: gzip.open(packed),
    b"BZh": lambda packed: bz2.open(packed),
    b"\xfd7zXZ": lambda packed: lzma.open(packed),
    b"\x28\xb5\x2f\xfd": lambda packed: zstd.open(packed),
    b"PK": _open_zipped_json,
}
