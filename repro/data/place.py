"""Where one split lies on disk, and how its files are found there."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

from repro.data.cache import stamps
from repro.data.content import read_entries


class Place(NamedTuple):
    annotations: Path  # a COCO file, or a folder of VOC or YOLO files
    images: Path
    format: Literal["coco", "voc", "yolo"] = "coco"
    other_images: tuple[Path, ...] = ()  # folders to try if the images are not in `images`
    members: tuple[Path, ...] = ()  # lists or folders of its images, if it does not take all
    description: Path | None = None  # YOLO's data.yaml


def image_folder(place: Place, file_names: Sequence[str]) -> Path:
    """Of the folders that the layout allows, the first that holds the most of a few images."""
    names = file_names[:: max(1, len(file_names) // 20)]

    def images_in(folder: Path) -> int:
        return int(stamps(folder / name for name in names).any(axis=1).sum())

    return max([place.images, *place.other_images], key=images_in)


def children(folder: Path) -> list[Path]:
    """What is in a folder and is not hidden, in order. Nothing if there is no such folder."""
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def child(folder: Path, *names: str) -> Path | None:
    """The first of the `names` that is in the folder, in any letter case."""
    by_name = {path.name.lower(): path for path in children(folder)}
    return next((by_name[name.lower()] for name in names if name.lower() in by_name), None)


def files_under(folder: Path, suffixes: Collection[str]) -> list[str]:
    """Their paths from the folder, in order, without hidden ones."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        start = Path(parent).relative_to(folder).as_posix() + "/"
        for name in names:
            if name[name.rfind(".") :].lower() in suffixes and not name.startswith("."):
                found.append(start.removeprefix("./") + name)
    return sorted(found)


def listed_classes(place: Place) -> list[str] | None:
    """From the list of class names that VOC and YOLO tools leave near the annotations."""
    folder = place.annotations.absolute()
    for nearby in (folder, *folder.parents[:2]):
        if file := child(nearby, "classes.txt", "labels.txt", "obj.names", "_darknet.labels"):
            return read_entries(file)
    return None


def plain_name(name: str) -> str:
    """One spelling for a file's path. Labelling servers escape names as in a URL, macOS stores
    accents apart from their letters, and Windows takes any letter case."""
    return unicodedata.normalize("NFC", unquote(name)).replace("\\", "/").casefold()


def base_name(name: str) -> str:
    return plain_name(name).rpartition("/")[2]


def without_suffix(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122  (a Path for each file would be slow)
