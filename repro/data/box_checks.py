"""What a split's boxes show by themselves, without its images or any results."""

from pathlib import Path

import numpy as np

from repro.data.problems import MAX_EXAMPLES, Kind, Problems
from repro.data.split import Array, Split


def check_training_boxes(split: Split, file: Path, problems: Problems) -> None:
    """Names the boxes that training leaves out or clips."""
    useless = ~split.trainable & ~split.crowd
    what = "boxes under a pixel or outside their image, kept for scoring but not trained on"
    _add_boxes(problems, "dropped", file, what, split, useless)
    frames = split.sizes[split.images, ::-1]
    crossing = _overflows(split.xywh[:, :2], split.xywh[:, 2:], frames) & ~useless
    what = "boxes that cross the border, clipped for training"
    _add_boxes(problems, "repaired", file, what, split, crossing)


def check_empty_boxes(split: Split, file: Path, problems: Problems) -> None:
    empty = (split.xywh[:, 2:] <= 0).any(axis=1) & ~split.crowd
    what = "boxes with no width or height, which count as missed, as in pycocotools"
    _add_boxes(problems, "warning", file, what, split, empty)


def check_convention(split: Split, file: Path, problems: Problems) -> None:
    """An error if the boxes fit their images only when they are not read as COCO's."""
    frames = split.sizes[split.images, ::-1]
    sized = frames[:, 0] > 0
    frames, xywh = frames[sized], split.xywh[sized]
    if not len(xywh):
        return
    first, second = xywh[:, :2], xywh[:, 2:]
    if (xywh <= 1).all() and frames.min() > 1:
        what = "boxes in fractions of the image, where pixels are needed"
        problems.add("error", file, what, len(xywh))
        return

    # Many boxes that fill just the first 100 pixels of far larger images are no accident.
    reach = (first + second).max(axis=0)
    if len(xywh) >= 20 and frames.min() >= 200 and ((reach > 90) & (reach < 100.1)).all():
        what = "boxes in percent of the image, where pixels are needed"
        problems.add("error", file, what, len(xywh))
        return

    # Real boxes cross the border too, but then they do not all fit under another reading.
    overflowing = _overflows(first, second, frames).sum()
    if len(xywh) < 10 or overflowing <= max(3, 0.1 * len(xywh)):
        return
    if (second >= first).all() and not _overflows(first, second - first, frames).any():
        what = "boxes that seem to be corners, not [x, y, width, height]"
        problems.add("error", file, what, len(xywh))
    elif not _overflows(first - second / 2, second, frames).any():
        what = "boxes that seem to start at their centre, not at their top left corner"
        problems.add("error", file, what, len(xywh))


def check_crowd_classes(split: Split, file: Path, problems: Problems) -> None:
    """Some tools mark every mask as a crowd."""
    only_crowds = np.setdiff1d(split.labels[split.crowd], split.labels[~split.crowd])
    what = "classes that are all crowds or flagged, so neither trained on nor scored"
    problems.add("warning", file, what, split.classes[only_crowds].tolist())


def check_unseen_classes(train: Split, val: Split, file: Path, problems: Problems) -> None:
    """`val` is labelled by the classes of `train`, or by -1 for one that `train` does not list."""
    unseen = np.setdiff1d(val.labels[~val.crowd & (val.labels >= 0)], train.labels[train.trainable])
    what = "classes with validation boxes but no training box, whose AP will be 0"
    problems.add("warning", file, what, train.classes[unseen].tolist())


def _overflows(corner: Array, extent: Array, frames: Array) -> Array:
    """[G] By more than a pixel. All three are [G, 2], x before y."""
    return ((corner < -1) | (corner + extent > frames + 1)).any(axis=1)


def _add_boxes(
    problems: Problems, kind: Kind, file: Path, what: str, split: Split, chosen: Array
) -> None:
    boxes = np.flatnonzero(chosen & (split.sizes[split.images, 0] > 0))
    examples = [
        f"{split.xywh[box].tolist()} in image {split.image_ids[split.images[box]]}"
        for box in boxes[:MAX_EXAMPLES]
    ]
    problems.add(kind, file, what, len(boxes), examples)
