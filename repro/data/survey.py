"""Reads the splits of a layout and checks them against their images, repairing what is unambiguous."""

import filecmp
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from repro.data.coco import in_folder, parse_annotations
from repro.data.inspection import Facts, inspect_images, relocate
from repro.data.layouts import Layout
from repro.data.problems import Problems
from repro.data.split import Array, Split


class Checked(NamedTuple):
    split: Split
    endings: Array  # [I] equal for files with equal content


class Survey:
    def __init__(self, layout: Layout, names: Sequence[str]) -> None:
        """Reads the annotations of the splits `names`."""
        self.layout, self.problems, self.splits = layout, Problems(), {}
        self._names_used: dict[str, list[str]] = {}
        for name in names:
            place = layout.splits[name]
            if not (annotations := parse_annotations(place.annotations, self.problems)):
                continue
            split, groupings = annotations
            self._names_used[name] = split.files.tolist()
            what = "categories that only group others and have no boxes"
            self.problems.add("dropped", place.annotations, what, split.classes[groupings].tolist())
            self.splits[name] = in_folder(split.without_classes(groupings), place.images.resolve())

    def with_classes(self, name: str, classes: Sequence[str], class_ids: Sequence[str]) -> Split:
        """The split labelled by another list of classes. Names decide: splits often number them differently."""
        split, file = self.splits[name], self.layout.splits[name].annotations
        if split.classes.tolist() == list(classes) and len(set(classes)) < len(classes):
            return split
        used, counts = split.classes[np.unique(split.labels)].tolist(), Counter(classes)
        self.problems.add(
            "error",
            file,
            "class names that are not unique",
            [one for one in used if counts[one] > 1],
        )
        self.problems.add(
            "error",
            file,
            "classes that were not trained on",
            [one for one in used if not counts[one]],
        )
        own_ids = dict(zip(split.classes.tolist(), split.class_ids.tolist(), strict=True))
        pairs = list(zip(classes, class_ids, strict=True))
        renumbered = [one for one, id_ in pairs if own_ids.get(one, id_) != id_]
        self.problems.add(
            "repaired",
            file,
            "classes with another id than in training, matched by name",
            renumbered,
        )
        return split.with_classes(classes, [own_ids.get(*pair) for pair in pairs])

    def check_images(
        self, name: str, split: Split, *, rescale: bool, decode: bool = False
    ) -> Checked:
        """`split` is the one called `name`, or part of it."""
        place, facts = self.layout.splits[name], inspect_images(split.files, decode=decode)
        if (facts.fault != "").any():
            sharing = [
                other
                for other in self._names_used
                if self.layout.splits[other].images == place.images
            ]
            files = relocate(
                split.files,
                place.images.resolve(),
                [n for one in sharing for n in self._names_used[one]],
            )
            if len(moved := files[files != split.files]):
                self.problems.add(
                    "repaired", place.annotations, "images found by their base name", moved.tolist()
                )
                split, facts = replace(split, files=files), inspect_images(files, decode=decode)
        return Checked(self._check_sizes(name, split, facts, rescale), facts.ending)

    def check_boxes(self, name: str, split: Split) -> None:
        file, sized = self.layout.splits[name].annotations, split.sizes[split.images, 0] > 0
        start, side, frame = split.xywh[:, :2], split.xywh[:, 2:], split.sizes[split.images, ::-1]

        def boxes(chosen: Array) -> _Named:
            return _Named(split, np.flatnonzero(chosen & sized))

        useless = ~split.trainable & ~split.crowd
        what = "boxes under a pixel or outside their image, kept for scoring but not trained on"
        self.problems.add("dropped", file, what, boxes(useless))
        overflowing = ((start < -1) | (start + side > frame + 1)).any(axis=1) & ~useless
        self.problems.add(
            "repaired",
            file,
            "boxes that cross the border, clipped for training",
            boxes(overflowing),
        )
        if sized.any() and (split.xywh[sized] <= 1).all() and frame[sized].min() > 1:
            self.problems.add(
                "error",
                file,
                "boxes in fractions of the image, where pixels are needed",
                len(start),
            )
        # Corners always pass the first test, and real boxes seldom pass both.
        elif (
            len(start) >= 10
            and ((side >= start) & (side <= frame + 1)).all()
            and overflowing.mean() > 0.3
        ):
            self.problems.add(
                "error",
                file,
                "boxes that seem to be corners, not [x, y, width, height]",
                len(start),
            )

    def shared_images(self, first: Checked, second: Checked) -> Array:
        """[I] Which images of `first` are, byte for byte, also in `second`."""
        others = dict(zip(second.endings.tolist(), second.split.files.tolist(), strict=True))
        shared = np.isin(first.endings, second.endings)
        for image in np.flatnonzero(shared):
            try:
                shared[image] = filecmp.cmp(
                    first.split.files[image], others[first.endings[image]], shallow=False
                )
            except OSError, ValueError:  # already reported
                shared[image] = False
        return shared

    def _check_sizes(self, name: str, split: Split, facts: Facts, rescale: bool) -> Split:
        file, files, usable = self.layout.splits[name].annotations, split.files, facts.fault == ""
        faults = [f"{files[image]}: {facts.fault[image]}" for image in np.flatnonzero(~usable)]
        self.problems.add("error", file, "images that cannot be used", faults)
        unsized = usable & ~split.sizes.any(axis=1)
        sizes = np.where(unsized[:, None], facts.upright, split.sizes)
        upright, as_stored = ((sizes == real).all(axis=1) for real in (facts.upright, facts.stored))
        misfits = [
            "{}: is {}x{}, but annotated as {}x{}".format(
                files[image], *facts.upright[image, ::-1], *sizes[image, ::-1]
            )
            for image in np.flatnonzero(usable & ~upright & ~as_stored)
        ]
        if rescale:
            self.problems.add("repaired", file, "images stretched to their annotated size", misfits)
        else:
            self.problems.add(
                "error",
                file,
                "images of another size than annotated, which --rescale stretches",
                misfits,
            )

        cases: Mapping[str, Array] = {
            "images with no stated size, read from their files": unsized,
            "images annotated without their EXIF rotation, left unturned": as_stored & ~upright,
            "greyscale, palette, alpha, CMYK or 16-bit images, read as 8-bit RGB": facts.mode
            != "RGB",
        }
        for what, chosen in cases.items():
            self.problems.add("repaired", file, what, files[chosen & usable].tolist())
        unconfirmed = (facts.orientation > 1) & upright & (as_stored | unsized)
        doubts = {
            "images turned by an EXIF tag that their size cannot confirm; look at their boxes": unconfirmed,
            "16-bit images that use 12 bits at most, and so come out dark": facts.dim,
        }
        for what, chosen in doubts.items():
            self.problems.add("warning", file, what, files[chosen & usable].tolist())
        return replace(split, sizes=sizes)


class _Named(Sequence[str]):
    """Boxes by image and coordinates. Only the few that a message shows are ever spelled out."""

    def __init__(self, split: Split, boxes: Array) -> None:
        self.split, self.boxes = split, boxes

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, some: slice) -> list[str]:  # type: ignore[override]
        split = self.split
        return [
            f"{split.xywh[box].tolist()} in image {split.image_ids[split.images[box]]}"
            for box in self.boxes[some]
        ]
