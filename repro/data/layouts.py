"""Where a data set's annotation files and images lie, as the common tools write them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from repro.data.scenes import generated_scenes
from repro.errors import InputError, listing
from repro.settings.request import DataSource

_NOT_BOXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_", "labels_")
_ROLES = {
    "train": r"train(ing)?(20\d\d)?",
    "val": r"val(id|idation)?(20\d\d)?",
    "test": r"test(ing)?",
}


class Place(NamedTuple):
    annotations: Path
    images: Path


class Layout(NamedTuple):
    name: str
    splits: dict[str, Place]  # by their own names
    train: str | None
    val: str | None


def find_layout(source: DataSource) -> Layout:
    root = source.data if source.names_data else generated_scenes()
    splits = _find_splits(root) if root else {}
    roles = {role: _named(role, splits) for role in _ROLES}
    roles["val"] = roles["val"] or (
        roles["test"] if roles["train"] and not source.val_share else None
    )
    for role, annotations, images in (
        ("train", source.train_annotations, source.train_images),
        ("val", source.val_annotations, source.val_images),
    ):
        if annotations:
            roles[role], splits[role] = role, _place(annotations)
        if images and (name := roles[role] or (next(iter(splits)) if len(splits) == 1 else None)):
            splits[name] = splits[name]._replace(images=images)
        elif images:
            raise InputError(f"--{role}-images needs --{role}-annotations.")
    if not splits:
        raise InputError(
            f"{root} {'holds no annotation file' if root and root.is_dir() else 'does not exist'}. These are looked "
            "for: annotations/*.json (COCO, CVAT), */_annotations.coco.json (Roboflow) and *.json (Label Studio). "
            "For any other layout, use --train-annotations, --train-images, --val-annotations and --val-images."
        )
    title = (root or next(iter(splits.values())).annotations.parent).resolve()
    name = (
        (title.stem if title.is_file() else title.name) if source.names_data else "generated scenes"
    )
    return Layout(name, splits, roles["train"], roles["val"])


def _find_splits(root: Path) -> dict[str, Place]:
    if root.is_file():
        return {_split_name(root): _place(root)}
    for pattern in (
        "annotations/instances*.json",
        "*/_annotations.coco.json",
        "annotations/*.json",
        "result.json",
        "*.json",
    ):
        files = [
            file
            for file in sorted(root.glob(pattern))
            if not file.name.startswith((".", *_NOT_BOXES))
        ]
        if files:
            splits = {_split_name(file): _place(file) for file in files}
            if len(splits) < len(files):
                raise InputError(
                    f"Cannot tell the splits in {root} apart: {listing([file.name for file in files])}."
                )
            return splits
    return {}


def _split_name(file: Path) -> str:
    return (
        file.resolve().parent.name
        if file.name == "_annotations.coco.json"
        else file.stem.removeprefix("instances_")
    )


def _place(annotations: Path) -> Place:
    folder, name = annotations.absolute().parent, _split_name(annotations)
    if folder.name != "annotations":
        return Place(annotations, folder)
    own = [folder.parent / name, folder.parent / "images" / name]
    return Place(
        annotations, next((one for one in [*own, folder.parent / "images"] if one.is_dir()), own[0])
    )


def _named(role: str, names: Iterable[str]) -> str | None:
    """Of train2014 and train2017, the later."""
    return max(
        (name for name in names if re.fullmatch(_ROLES[role], name, re.IGNORECASE)), default=None
    )
