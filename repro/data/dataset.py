"""A data set's training and validation splits, cleaned once for every implementation."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from repro.data.box_checks import check_unseen_classes
from repro.data.fingerprint import fingerprint
from repro.data.layouts import Layout, find_layout
from repro.data.problems import Problems
from repro.data.split import Split
from repro.data.survey import Survey, shared_images
from repro.errors import InputError, listing
from repro.settings.recipe import Input
from repro.settings.request import DataSource

COCO_IMAGE_COUNTS = (118_287, 5_000)
SAME_SPLITS = " (scored on its training images)"


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split  # only images with something to learn from
    val: Split
    fingerprint: str
    is_coco: bool  # all of train2017 and val2017, so that scores compare with published ones
    notes: list[str]  # what was repaired or left out, for the user
    train_images_in_all: int  # before `input.train_images` took a sample

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val}


def open_dataset(source: DataSource, settings: Input) -> Dataset:
    survey, (train_name, val_name), train, whole_val = read_splits(source, settings.short_side)
    name = survey.layout.name
    problems = survey.problems
    file = survey.layout.splits[train_name].annotations
    is_coco = (len(train), len(whole_val)) == COCO_IMAGE_COUNTS and len(train.classes) == 80
    if not train.sizes.all():  # which boxes can be trained on depends on them
        train = survey.check_images(train_name, train, rescale=source.rescale).split
        problems.raise_errors()
    survey.check_boxes(train_name, train)
    usable = np.unique(train.images[train.trainable])
    what = "images with no objects, not trained on"
    problems.add("dropped", file, what, len(train) - len(usable))
    problems.raise_errors()
    if not len(usable):
        raise InputError(f"{file} has no training box: there are none, or all are crowds or empty.")

    train = sample(train.subset(usable), settings.train_images)
    train = survey.check_images(train_name, train, rescale=source.rescale).split
    val = sample(whole_val, settings.val_images)
    val = survey.check_images(val_name, val, rescale=source.rescale).split
    survey.check_boxes(val_name, val)
    problems.raise_errors()

    # The protocol of published results fixes COCO's splits, whatever they share. Elsewhere the
    # whole validation split counts, because `evaluate` scores the model on all of it.
    if not is_coco:
        shared = shared_images(train.files, survey.located(val_name, whole_val.files))
        if shared.all():  # nobody makes both splits the same by mistake
            name += SAME_SPLITS
        elif shared.any():
            what = "images that are validated on too"
            problems.add("dropped", file, what, train.files[shared].tolist())
            train = train.subset(np.flatnonzero(~shared))
    check_unseen_classes(train, val, file, problems)
    return Dataset(
        name, train, val, fingerprint(train, val), is_coco, problems.notes(), len(usable)
    )


def open_validation(
    source: DataSource,
    classes: Sequence[str],
    class_ids: Sequence[str],
    problems: Problems | None = None,
    short_side: int = 0,
) -> tuple[str, Split]:
    """The name of the data and its whole validation split, labelled by a model's `classes` if it
    has any. What was repaired or left out is added to `problems`."""
    layout = find_layout(source, short_side)
    name = _split_names(layout, source)[1] if source.val_share or not layout.val else layout.val
    survey = Survey(layout, [name])
    survey.problems.raise_errors()
    split = survey.with_classes(name, classes, class_ids) if classes else survey.splits[name]
    survey.problems.raise_errors()
    if source.val_share:
        split = hold_out(split, source.val_share)[1]
    split = survey.check_images(name, split, rescale=source.rescale).split
    survey.check_boxes(name, split)
    survey.problems.raise_errors()
    if problems:
        problems.found += survey.problems.found
    return layout.name, split


def read_splits(
    source: DataSource, short_side: int = 0
) -> tuple[Survey, tuple[str, str], Split, Split]:
    """The whole training and validation splits with their names, from the annotations alone."""
    layout = find_layout(source, short_side)
    names = _split_names(layout, source)
    survey = Survey(layout, list(dict.fromkeys(names)))
    survey.problems.raise_errors()
    train = survey.splits[names[0]]
    if source.val_share:
        return survey, names, *hold_out(train, source.val_share)
    val = survey.with_classes(names[1], train.classes.tolist(), train.class_ids.tolist())
    survey.problems.raise_errors()
    return survey, names, train, val


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Training and validation parts. File names decide, not ids or the order of records."""
    # Roboflow names the augmented copies of a photograph NAME.rf.HASH.jpg. They stay together.
    names = [
        file.rpartition("/")[2].partition(".rf.")[0] or id_
        for file, id_ in zip(split.files, split.image_ids, strict=True)
    ]
    shuffled = sorted(
        set(names), key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest()
    )
    if len(shuffled) < 2 or not 0 < share < 1:
        raise InputError(
            "--val-share needs a share between 0 and 1, and at least two different images."
        )
    count = min(len(shuffled) - 1, max(1, round(share * len(shuffled))))
    held = set(shuffled[:count])
    is_held = np.array([name in held for name in names])
    return split.subset(np.flatnonzero(~is_held)), split.subset(np.flatnonzero(is_held))


def sample(split: Split, count: int | None) -> Split:
    """At most `count` images, the same ones for every seed."""
    if count is None or count >= len(split):
        return split
    return split.subset(np.sort(np.random.default_rng(0).permutation(len(split))[:count]))


def _split_names(layout: Layout, source: DataSource) -> tuple[str, str]:
    others = [name for name in layout.splits if name != layout.val]
    train = layout.train or (others[0] if len(others) == 1 else None)
    if source.val_share and layout.val and train:
        raise InputError(
            f"{layout.name} already has the validation split {layout.val}, "
            "so leave out --val-share."
        )
    if source.val_share and (only := train or (layout.val if not others else None)):
        return only, only
    if train and layout.val:
        return train, layout.val
    if len(layout.splits) == 1:
        raise InputError(
            f"{layout.name} has only one split, {next(iter(layout.splits))}. Add --val-share 0.2 "
            "to hold out a fixed fifth of its images for validation, or name the splits with "
            "--train-annotations and --val-annotations."
        )
    raise InputError(
        f"Cannot tell which splits of {layout.name} are for training and validation: "
        f"{listing(list(layout.splits))}. Name them with --train-annotations and --val-annotations."
    )
