"""Classes that lost much of their score, beyond chance. A mean over 80 classes can hide one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from repro.data.split import Array, Detections, Split
from repro.metrics.matches import best_overlaps

LOST_SHARE = 0.25  # of a class's score
_CHANCE = 0.005  # of a false alarm in any class, for each of the three kinds of evidence
_IMAGES_FOR_BOOTSTRAP = 20
_FOUND_IOU = 0.5
_MOVED_SHARE = 0.1
_WORSE_PER_BETTER = 5  # a class that is merely noisier than the rest moves both ways


class LostClass(NamedTuple):
    name: str
    before: float
    after: float
    evidence: str


class _Moves(NamedTuple):
    """[K] Numbers of images, for each class."""

    found: Array  # in which the class had been found
    worse: Array  # in which its objects lost their boxes, or those fit much less well
    better: Array


def lost_classes(
    truth: Split,
    boxes: tuple[Detections, Detections],
    scores: tuple[Array, Array],
    *,
    proposals: bool,
) -> Iterator[LostClass]:
    """Each pair is before and after. `scores` [1 + B, K] are as they are, then resampled."""
    before, after = scores
    scored = ~np.isnan(before[0])
    suspects = np.flatnonzero((before[0] > 0) & (after[0] <= (1 - LOST_SHARE) * before[0]))
    if not len(suspects):
        return
    chance = _CHANCE / scored.sum()
    moves = _moves(truth, *boxes, proposals)
    for label in suspects.tolist():
        images = len(np.unique(truth.images[~truth.crowd & (truth.labels == label)]))
        if not proposals and _vanished(truth, *boxes, label) <= chance:
            evidence = "It has no detection left"
        elif _moved_unlike_the_rest(moves, label) <= chance:
            evidence = "Its boxes got worse far more often than those of the other classes"
        elif _fell_in_resamples(after[:, label] - before[:, label], images) <= chance:
            evidence = "Its score fell by far more than resampling the images moves it"
        else:
            continue
        name = str(truth.classes[label])
        yield LostClass(name, float(before[0, label]), float(after[0, label]), evidence)


def _vanished(truth: Split, before: Detections, after: Detections, label: int) -> float:
    """The chance that a class is named in none of its images again, going by all classes."""
    if label in after.labels:
        return 1.0
    old, new = (np.unique(_cells(truth, boxes)) for boxes in (before, after))
    images = (old % len(truth.classes) == label).sum()
    return _fisher(images, images, len(np.setdiff1d(old, new)), len(old))


def _moved_unlike_the_rest(moves: _Moves, label: int) -> float:
    """The chance that so many of a class's images get worse, going by all classes.

    A rare class has too few images to tell its own noise.
    """
    found, worse, better = (int(counts[label]) for counts in moves)
    others_found = moves.found.sum() - found
    others_moved = (moves.worse + moves.better).sum() - worse - better
    if worse > better and others_found and not others_moved:
        return 0.0  # there is no noise to blame
    if worse <= _WORSE_PER_BETTER * better:
        return 1.0
    return _fisher(worse, found, moves.worse.sum(), moves.found.sum())


def _fisher(events: int, trials: int, all_events: int, all_trials: int) -> float:
    """The chance of at least so many of all the events falling on these trials."""
    return float(stats.hypergeom.sf(events - 1, all_trials, all_events, trials))


def _cells(truth: Split, boxes: Split | Detections) -> Array:
    """A number for each box's pair of image and class."""
    return boxes.images * len(truth.classes) + boxes.labels


def _fell_in_resamples(changes: Array, images: int) -> float:
    """The chance of such a fall, by Student's t: percentiles do not reach far enough out."""
    if images < _IMAGES_FOR_BOOTSTRAP:
        return 1.0
    deviation = np.nanstd(changes[1:])
    return float(stats.t.cdf(changes[0] / deviation, images - 1)) if deviation else 0.0


def _moves(truth: Split, before: Detections, after: Detections, proposals: bool) -> _Moves:
    """By image and not by object, since the objects of one image move together."""
    objects = ~truth.crowd
    class_count = len(truth.classes)
    cells, cell_of_object = np.unique(_cells(truth, truth)[objects], return_inverse=True)

    def fit(boxes: Detections) -> Array:
        """For each class in each image, the summed IoU of the objects that are found."""
        iou = best_overlaps(truth, boxes, by_class=not proposals)[0][objects]
        return np.bincount(cell_of_object, iou * (iou >= _FOUND_IOU))

    def images_by_class(chosen: Array) -> Array:
        return np.bincount(cells[chosen] % class_count, minlength=class_count)

    old, new = fit(before), fit(after)
    return _Moves(
        found=images_by_class(old > 0),
        worse=images_by_class(new < (1 - _MOVED_SHARE) * old),
        better=images_by_class(old < (1 - _MOVED_SHARE) * new),
    )
