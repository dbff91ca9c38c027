"""Reads the splits of a layout and checks them against their images, repairing what is clear."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repro.data.box_checks import check_convention, check_crowd_classes, check_training_boxes
from repro.data.cache import stamps
from repro.data.coco import in_folder, parse_annotations
from repro.data.fingerprint import content_hashes
from repro.data.inspection import Facts, inspect_images, relocate
from repro.data.layouts import Layout
from repro.data.place import image_folder
from repro.data.problems import Kind, Problems
from repro.data.records import match_classes
from repro.data.split import Array, Split


class Checked(NamedTuple):
    split: Split
    usable: Array  # [I] False for the images that are reported as errors


class Survey:
    def __init__(self, layout: Layout, names: Sequence[str]) -> None:
        """Reads the annotations of the splits `names`."""
        self.layout = layout
        self.problems = Problems()
        self.splits: dict[str, Split] = {}
        self._folders: dict[str, Path] = {}  # of each split's images
        self._file_names: dict[str, list[str]] = {}  # as each split's annotations give them
        for name in names:
            place = layout.splits[name]
            if not (annotations := parse_annotations(place, self.problems)):
                continue
            split, groupings = annotations
            what = "categories that only group others and have no boxes"
            self.problems.add("dropped", place.annotations, what, split.classes[groupings].tolist())
            self._file_names[name] = split.files.tolist()
            self._folders[name] = image_folder(place, self._file_names[name]).resolve()
            self.splits[name] = in_folder(split.without_classes(groupings), self._folders[name])

    def with_classes(self, name: str, classes: Sequence[str], class_ids: Sequence[str]) -> Split:
        """The split labelled by another list of classes. Names decide, because splits often number
        them differently."""
        split = self.splits[name]
        counts = Counter(classes)
        if split.classes.tolist() == list(classes) and len(counts) < len(classes):
            return split
        positions = match_classes(classes, split.classes.tolist()).tolist()
        spelled_alike = [
            classes[position] if position >= 0 else class_
            for class_, position in zip(split.classes.tolist(), positions, strict=True)
        ]
        split = replace(split, classes=np.array(spelled_alike))
        used = split.classes[np.unique(split.labels)].tolist()
        repeated = [class_ for class_ in used if counts[class_] > 1]
        self._add("error", name, "class names that are not unique", repeated)
        unknown = [class_ for class_ in used if not counts[class_]]
        self._add("error", name, "classes that were not trained on", unknown)

        ids_here = dict(zip(split.classes.tolist(), split.class_ids.tolist(), strict=True))
        pairs = list(zip(classes, class_ids, strict=True))
        renumbered = [class_ for class_, id_ in pairs if ids_here.get(class_, id_) != id_]
        what = "classes with another id than in training, matched by name"
        self._add("repaired", name, what, renumbered)
        return split.with_classes(classes, [ids_here.get(class_, id_) for class_, id_ in pairs])

    def check_images(
        self, name: str, split: Split, *, rescale: bool, decode: bool = False
    ) -> Checked:
        """`split` is the one called `name`, or part of it."""
        facts = inspect_images(split.files, decode=decode)
        if (facts.fault != "").any():
            files = self.located(name, split.files)
            if moved := files[files != split.files].tolist():
                self._add("repaired", name, "images found by their base name", moved)
                split = replace(split, files=files)
                facts = inspect_images(files, decode=decode)
        usable = facts.fault == ""
        faults = [f"{split.files[i]}: {facts.fault[i]}" for i in np.flatnonzero(~usable)]
        self._add("error", name, "images that cannot be used", faults)
        return Checked(self._check_sizes(name, split, facts, rescale), usable)

    def located(self, name: str, files: Array) -> Array:
        """The `files` of a split, with those that are missing looked for in its image folder."""
        folder = self._folders[name]
        sharing = [other for other in self._folders if self._folders[other] == folder]
        every_name = [file for other in sharing for file in self._file_names[other]]
        return relocate(files, folder, every_name)

    def check_boxes(self, name: str, split: Split) -> None:
        file = self.layout.splits[name].annotations
        check_training_boxes(split, file, self.problems)
        check_convention(split, file, self.problems)
        check_crowd_classes(split, file, self.problems)

    def _check_sizes(self, name: str, split: Split, facts: Facts, rescale: bool) -> Split:
        files = split.files
        usable = facts.fault == ""
        unsized = usable & ~split.sizes.any(axis=1)
        real_sizes = facts.upright
        sizes = np.where(unsized[:, None], real_sizes, split.sizes)
        upright = (sizes == real_sizes).all(axis=1)
        as_stored = (sizes == facts.stored).all(axis=1)
        misfits = [
            f"{files[i]}: is {_size_text(real_sizes[i])}, but annotated as {_size_text(sizes[i])}"
            for i in np.flatnonzero(usable & ~upright & ~as_stored)
        ]
        if rescale:
            self._add("repaired", name, "images stretched to their annotated size", misfits)
        else:
            what = "images of another size than annotated, which --rescale stretches"
            self._add("error", name, what, misfits)

        not_rgb = facts.mode != "RGB"
        repairs = {
            "images with no stated size, read from their files": unsized,
            "images annotated without their EXIF rotation, left unturned": as_stored & ~upright,
            "greyscale, palette, alpha, CMYK, 16-bit or float images, read as 8-bit RGB": not_rgb,
        }
        for what, chosen in repairs.items():
            self._add("repaired", name, what, files[chosen & usable].tolist())
        unconfirmed = (facts.orientation > 1) & upright & (as_stored | unsized)
        what = "images turned by an EXIF tag that their size cannot confirm; look at their boxes"
        self._add("warning", name, what, files[unconfirmed & usable].tolist())
        return replace(split, sizes=sizes)

    def _add(self, kind: Kind, name: str, what: str, cases: Sequence[object]) -> None:
        self.problems.add(kind, self.layout.splits[name].annotations, what, cases)


def shared_images(files: Array, others: Array) -> Array:
    """[files] Which of them are, byte for byte, among the `others`. A missing file is not."""
    lengths = stamps(files.tolist())[:, 0]
    other_lengths = stamps(others.tolist())[:, 0]
    # Only files of equal length need to be read.
    common = np.intersect1d(lengths[lengths > 0], other_lengths)
    shared = np.isin(lengths, common)
    suspects = others[np.isin(other_lengths, common)].tolist()
    hashes = set(content_hashes([file for file in suspects if Path(file).is_file()]))
    shared[shared] = [found in hashes for found in content_hashes(files[shared].tolist())]
    return shared


def _size_text(size: Array) -> str:
    height, width = size
    return f"{width}x{height}"
