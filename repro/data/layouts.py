"""Where a data set's annotations and images lie, as the common tools write them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from repro.data.place import Place, child, children
from repro.errors import InputError, listing
from repro.settings.request import DataSource
lazy from repro.data.scenes import scenes_for
lazy from repro.data.yolo import counterpart, read_description, resolve

_NOT_BOXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_", "labels_")
_ROLES = {
    "train": r"train(ing|val)?(20\d\d)?",
    "val": r"val(id|idation)?(20\d\d)?",
    "test": r"test(ing)?(20\d\d)?",
}
_SNIFFED_BYTES = 4 << 20  # a larger JSON file in a data set is taken to hold its annotations
_YAML = (".yaml", ".yml")

type Splits = dict[str, Place]  # by their own names


class Layout(NamedTuple):
    name: str
    splits: Splits
    train: str | None
    val: str | None


def find_layout(source: DataSource, short_side: int = 0) -> Layout:
    """With no data named, it is that of the generated scenes that suit `short_side`."""
    root = source.data if source.names_data else scenes_for(short_side)
    all_named = source.train_annotations and source.val_annotations
    splits = _find_splits(root) if root and not all_named else {}
    roles = {role: _named(role, splits) for role in _ROLES}
    if not roles["val"] and roles["train"] and not source.val_share:
        roles["val"] = roles["test"]

    for role, annotations, images in (
        ("train", source.train_annotations, source.train_images),
        ("val", source.val_annotations, source.val_images),
    ):
        if annotations:
            splits = _with_named_split(splits, role, roles[role], annotations, root)
            roles[role] = role
        if images:
            name = roles[role] or (next(iter(splits)) if len(splits) == 1 else None)
            if not name:
                raise InputError(f"--{role}-images needs --{role}-annotations.")
            splits[name] = splits[name]._replace(images=images, other_images=())
    if not splits:
        raise _nothing_found(root)

    title = (root or next(iter(splits.values())).annotations.parent).resolve()
    name = title.stem if title.is_file() else title.name
    return Layout(
        name if source.names_data else "generated scenes", splits, roles["train"], roles["val"]
    )


def scored_place(path: Path) -> Place:
    """The validation split of the data at `path`, or its only split."""
    layout = find_layout(DataSource(data=path))
    if layout.val:
        return layout.splits[layout.val]
    if len(layout.splits) > 1:
        raise InputError(
            f"Cannot tell which split of {path} to use: {listing(list(layout.splits))}. "
            "Name its annotation file, folder or list."
        )
    return next(iter(layout.splits.values()))


def _with_named_split(
    splits: Splits, role: str, replaced: str | None, annotations: Path, root: Path | None
) -> Splits:
    """The splits with the one that a flag names, in place of the one found for its role."""
    is_folder_or_list = annotations.is_dir() or annotations.suffix.lower() in (*_YAML, ".txt")
    if not is_folder_or_list:
        place = _coco_place(annotations)
    else:
        found = _find_splits(annotations)
        if not (name := next(iter(found)) if len(found) == 1 else _named(role, found)):
            raise InputError(f"{annotations} holds no annotations for --{role}-annotations.")
        place = found[name]
    # A file of corrected annotations may lie anywhere, while the images stay where they were.
    usual = [splits[replaced].images, *splits[replaced].other_images] if replaced else []
    if root:
        usual += [root / "images", root]
    place = place._replace(other_images=(*place.other_images, *usual))
    kept = {
        name: other
        for name, other in splits.items()
        if name != replaced and (other.annotations != annotations or _has_role(name))
    }
    return kept | {role: place}


def _nothing_found(root: Path | None) -> InputError:
    if not (root and root.exists()):
        return InputError(f"{root} does not exist.")
    return InputError(
        f"{root} holds no annotation file. These are looked for: annotations/*.json, "
        "SPLIT/*.json and *.json (COCO), Annotations/*.xml (Pascal VOC), and data.yaml or "
        "labels/ (YOLO). For any other layout, use --train-annotations, --train-images, "
        "--val-annotations and --val-images."
    )


def _find_splits(root: Path) -> Splits:
    if root.is_dir():
        # Other JSON files often lie beside VOC and YOLO data, so a loose one must look like COCO.
        return (
            _coco_splits(root, "annotations/instances*.json", "*/_annotations.coco.json")
            or _coco_splits(root, "annotations/*.json", "result.json")
            or (any(map(_looks_like_coco, root.glob("*.json"))) and _coco_splits(root, "*.json"))
            or _described_splits(children(root))
            or _folder_splits(root)
            or _coco_splits(root, "*.json")
            or _coco_splits(root, "*/*.json", "*/annotations/*.json", in_split_folders=True)
        )
    if not root.is_file():
        return {}
    if root.suffix.lower() in _YAML:
        return _described_splits([root])
    if root.suffix.lower() == ".txt":  # ImageSets/Main/val.txt
        folders = root.absolute().parents
        voc = _folder_place(folders[2]) if len(folders) > 2 else None
        return {root.stem: voc._replace(members=(root,))} if voc and voc.format == "voc" else {}
    return {_split_name(root): _coco_place(root)}


def _coco_splits(root: Path, *patterns: str, in_split_folders: bool = False) -> Splits:
    """The files of the first pattern that has any."""
    for pattern in patterns:
        files = sorted(root.glob(pattern, case_sensitive=False))
        files = [file for file in files if not file.name.startswith((".", *_NOT_BOXES))]
        if in_split_folders:
            files = [file for file in files if _has_role(file.relative_to(root).parts[0])]
            names = [file.relative_to(root).parts[0] for file in files]
        else:
            names = [_split_name(file) for file in files]
        if len(set(names)) < len(files):
            shown = [file.relative_to(root) for file in files]
            raise InputError(f"Cannot tell the splits in {root} apart: {listing(shown)}.")
        if files:
            return {name: _coco_place(file) for name, file in zip(names, files, strict=True)}
    return {}


def _looks_like_coco(file: Path) -> bool:
    with file.open("rb") as content:
        start = content.read(_SNIFFED_BYTES)
    return len(start) == _SNIFFED_BYTES or (b'"annotations"' in start and b'"images"' in start)


def _split_name(file: Path) -> str:
    if file.name == "_annotations.coco.json":
        return file.resolve().parent.name
    return file.stem.removeprefix("instances_")


def _coco_place(annotations: Path) -> Place:
    folder, name = annotations.absolute().parent, _split_name(annotations)
    if folder.name.lower() == "annotations":
        root = folder.parent
        usual = [root / name, root / "images" / name, root / "images", root]
    else:
        root = folder
        usual = [root, root / name, root / "images" / name, root / "images", root / "data"]
    for role in _ROLES:  # such as Valid/ for val.json
        if _named(role, [name]):
            usual += [path for path in children(root) if _named(role, [path.name])]
    first, *others = [path for path in usual if path.is_dir()] or usual
    return Place(annotations, first, other_images=tuple(others))


def _described_splits(files: Iterable[Path]) -> Splits:
    """The splits that a YOLO data.yaml among the `files` names."""
    for file in files:
        description = read_description(file) if file.suffix.lower() in _YAML else {}
        if "names" not in description:
            continue
        root = file.absolute().parent
        start = root / str(description.get("path") or "")
        splits = {}
        for name, entries in description.items():
            if not (_has_role(name) and entries):
                continue
            entries = entries if isinstance(entries, list) else [entries]
            members = tuple(resolve(str(entry), start, root) for entry in entries)
            if len(members) == 1 and members[0].is_dir():
                images = child(members[0], "images") or members[0]
                labels = counterpart(images, "images", "labels")
                splits[name] = Place(labels, images, "yolo", description=file)
            elif all(member.exists() for member in members):
                splits[name] = Place(members[0], root, "yolo", members=members, description=file)
            elif not _named("test", [name]):  # exports name a test split that they do not have
                raise InputError(f"{file} names {listing(entries)} for `{name}`: it is not there.")
        if splits:
            return splits
    return {}


def _folder_splits(root: Path) -> Splits:
    """Of VOC or YOLO data, from the names of its folders and lists."""
    labels = child(root, "labels", "annotations")
    for parent in (root, labels) if labels else (root,):
        folders = [path for path in children(parent) if _has_role(path.name)]
        if splits := {path.name: place for path in folders if (place := _folder_place(path))}:
            return splits
    if not (place := _folder_place(root)):
        return {}
    sets = child(root, "imagesets")
    lists = children(child(sets, "main") or sets) if sets and place.format == "voc" else []
    splits = {file.stem: place._replace(members=(file,)) for file in lists if _has_role(file.stem)}
    if "train" in splits and "val" in splits:
        splits.pop("trainval", None)
    return splits or {root.resolve().name: place}


def _folder_place(folder: Path) -> Place | None:
    """The VOC or YOLO files in a folder, or in its Annotations/ or labels/."""
    folder = folder.absolute()
    for annotations in filter(
        None, [child(folder, "annotations"), child(folder, "labels"), folder]
    ):
        suffixes = {path.suffix.lower() for path in children(annotations)}
        mirrors = [
            counterpart(annotations, old, new)
            for old in ("annotations", "labels")
            for new in ("jpegimages", "images")
        ]
        images = next((path for path in mirrors if path != annotations), folder)
        if ".xml" in suffixes:
            return Place(annotations, images, "voc")
        # Any folder may hold a README.txt, but not beside an image of the same name.
        stems = {path.stem for path in children(images) if path.suffix.lower() != ".txt"}
        labels = [path for path in children(annotations) if path.suffix.lower() == ".txt"]
        is_named = annotations.name.lower() == "labels" or images != folder
        if labels and (is_named or any(path.stem in stems for path in labels)):
            return Place(annotations, images, "yolo", description=_description_near(annotations))
    return None


def _description_near(labels: Path) -> Path | None:
    nearby = (
        child(folder, "data.yaml", "dataset.yaml") for folder in (labels, *labels.parents[:2])
    )
    return next(filter(None, nearby), None)


def _has_role(name: str) -> bool:
    return any(_named(role, [name]) for role in _ROLES)


def _named(role: str, names: Iterable[str]) -> str | None:
    """Of train2014 and train2017, the later."""
    matches = [name for name in names if re.fullmatch(_ROLES[role], name, re.IGNORECASE)]
    return max(matches, default=None)
