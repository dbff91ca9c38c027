"""A folder in the COCO layout, checked and cleaned once for every implementation and the scorer."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from repro.data.coco import read_annotations
from repro.data.scenes import generated_scenes
from repro.data.split import Split
from repro.errors import InputError, listing
from repro.recipe import Input

COCO_IMAGE_COUNTS = (118_287, 5_000)
MAX_IMAGE_PIXELS = 150_000_000
GENERATED = "generated scenes"


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split  # only images with something to learn from
    val: Split
    fingerprint: str
    is_coco: bool  # all of train2017 and val2017, so that scores compare with published ones
    notes: list[str]  # what was left out, for the user


def open_dataset(folder: Path | None, settings: Input) -> Dataset:
    """Read `folder`, or generated scenes for None."""
    root = folder or generated_scenes()
    train, val = read_split(root, "train2017"), read_split(root, "val2017")
    is_coco = (len(train), len(val)) == COCO_IMAGE_COUNTS and len(train.classes) == 80
    val = align_classes(val, train.classes.tolist(), train.class_ids.tolist())

    usable = np.unique(train.images[train.trainable])
    if not len(usable):
        raise InputError(f"{root} has no training box: there are none, or all are crowds or empty.")
    left_out = {
        "boxes under a pixel or outside their image": int((~train.trainable & ~train.crowd).sum()),
        "images with no objects": len(train) - len(usable),
    }
    notes = [f"Left out of training: {count} {what}." for what, count in left_out.items() if count]
    train, val = sample(train.subset(usable), settings.train_images), sample(val, settings.val_images)
    name = root.resolve().name if folder else GENERATED
    return Dataset(name, train, val, checked_fingerprint(train, val), is_coco, notes)


def read_split(root: Path, name: str) -> Split:
    annotations = root / "annotations" / f"instances_{name}.json"
    if not annotations.is_file():
        raise InputError(
            f"{annotations} does not exist. A data folder holds annotations/instances_train2017.json, "
            "annotations/instances_val2017.json and the image folders train2017/ and val2017/."
        )
    return read_annotations(annotations, (root / name).resolve())


def align_classes(split: Split, classes: Sequence[str], class_ids: Sequence[str]) -> Split:
    """Label `split` by a model's list of classes. Names decide: splits often number them differently."""
    if split.classes.tolist() == list(classes):
        return split
    used = split.classes[np.unique(split.labels)].tolist()
    if repeated := [name for name in used if Counter(classes)[name] > 1]:
        raise InputError(f"Classes are matched by name, and several are called {listing(repeated)}.")
    if strangers := [name for name in used if name not in classes]:
        raise InputError(f"The validation split has classes that were not trained on: {listing(strangers)}.")
    own_ids = dict(zip(split.classes.tolist(), split.class_ids.tolist(), strict=True))
    return split.with_classes(classes, [own_ids.get(*pair) for pair in zip(classes, class_ids, strict=True)])


def sample(split: Split, count: int | None) -> Split:
    """At most `count` images, the same ones for every seed."""
    if count is None or count >= len(split):
        return split
    return split.subset(np.sort(np.random.default_rng(0).permutation(len(split))[:count]))


def checked_fingerprint(*splits: Split) -> str:
    """Check every image's header, and hash the annotations with the length and last bytes of each file."""
    fingerprint, problems = hashlib.sha256(), []
    for split in splits:
        for field in fields(split):
            if field.name != "files":  # moving the folder changes nothing
                fingerprint.update(getattr(split, field.name).tobytes())
        for file, (height, width) in zip(split.files.tolist(), split.sizes.tolist(), strict=True):
            if problem := image_problem(Path(file), (width, height), fingerprint.update):
                problems.append(f"\n  {file}: {problem}")
    if problems:
        raise InputError(f"{len(problems)} images cannot be used:{listing(problems, 20)}")
    return fingerprint.hexdigest()[:10]


def image_problem(
    path: Path, declared: tuple[int, int] | None = None, hash_into: Callable[[bytes], None] = lambda _: None
) -> str | None:
    """What its header shows to be wrong with an image, whose width and height may have been declared."""
    try:
        size, tail = _inspect(path)
    except Image.DecompressionBombError:
        size, tail = (MAX_IMAGE_PIXELS, 2), b""
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or "not a readable image"
    hash_into(tail)
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        return f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    if declared and size != declared:
        return f"is {size[0]}x{size[1]}, but annotated as {declared[0]}x{declared[1]}"
    return None


def _inspect(path: Path) -> tuple[tuple[int, int], bytes]:
    """An image's width and height once turned upright, and bytes that change when it does."""
    with path.open("rb") as file:
        with Image.open(file) as image:
            # For a PNG without the tag in its header, `getexif` would decode every pixel to look further.
            tagged = image.format != "PNG" or "exif" in image.info
            sideways = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = (image.height, image.width) if sideways else image.size
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 4096))
        return size, length.to_bytes(8) + file.read()
