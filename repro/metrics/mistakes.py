"""What a detector gets wrong: by type of error, by pair of classes, and image by image."""

from typing import Any, NamedTuple

import numpy as np

from repro.data.split import Array, Detections, Split
from repro.metrics.matches import DetectionMatches, best_overlaps
from repro.metrics.recall import IOU_THRESHOLDS

_FOUND_IOU = 0.5
_BACKGROUND_IOU = 0.1
_TIGHT = 5  # the position of 0.75 among the IoU thresholds
_NEARLY_BEST = 0.9  # of the best F1
_TIDE_TYPES = {
    "class": "Cls",
    "position": "Loc",
    "class and position": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "miss": "Miss",
}


class ErrorType(NamedTuple):
    number: int
    cost: float  # the points, at IoU 0.5, that mending these errors alone would gain


class Mistakes(NamedTuple):
    by_type: dict[str, ErrorType]
    by_image: Array  # [I] missed objects and false boxes, averaged over the IoU thresholds
    shown: Detections  # the boxes worth drawing
    least_score: float | None = None  # of the detections that the matrix and the images count
    confusion: Array | None = None  # [K + 1, K + 1] objects by detections; the last is background


def detection_mistakes(
    truth: Split, matches: DetectionMatches, evaluation: Any, least_score: float, loose_cost: float
) -> Mistakes:
    """`evaluation` is hotcoco's, of the same detections. `loose_cost` is AP50 less AP75."""
    tide = evaluation.tide_errors(pos_thr=_FOUND_IOU, bg_thr=_BACKGROUND_IOU)
    by_type = {
        name: ErrorType(tide["counts"][key], 100 * tide["delta_ap"][key])
        for name, key in _TIDE_TYPES.items()
    }
    missed = by_type["miss"]
    by_type["miss"] = missed._replace(cost=missed.cost + _cost_of_unfound_classes(truth, matches))
    loose = matches.hits[:, 0] & ~matches.hits[:, _TIGHT]
    by_type["loose fit"] = ErrorType(int(loose.sum()), loose_cost)
    confident = matches.detections.scores >= least_score
    shown = matches.detections.subset(confident)
    hits = matches.hits[confident].mean(axis=1)
    false = 1 - hits - matches.ignored[confident].mean(axis=1)
    objects = np.bincount(truth.images[~truth.crowd], minlength=len(truth))
    by_image = objects + np.bincount(shown.images, false - hits, len(truth))
    confusion = evaluation.confusion_matrix(
        iou_thr=_FOUND_IOU, max_det=max(1, len(shown.scores)), min_score=least_score
    )
    return Mistakes(by_type, by_image, shown, least_score, confusion["matrix"].astype(np.int64))


def proposal_mistakes(truth: Split, proposals: Detections, recalled: Array) -> Mistakes:
    """Proposals have no class and may be many, so only an object's fate can be an error."""
    objects = ~truth.crowd
    iou, closest = best_overlaps(truth, proposals, by_class=False)
    lost = objects & (recalled == 0)
    is_near = iou >= _BACKGROUND_IOU
    thresholds_met = np.rint(recalled * len(IOU_THRESHOLDS))
    numbers = {
        "position": int((lost & is_near).sum()),
        "miss": int((lost & ~is_near).sum()),
        "loose fit": int(((thresholds_met > 0) & (thresholds_met <= _TIGHT)).sum()),
    }
    by_type = {
        name: ErrorType(number, float(100 * number / objects.sum()))
        for name, number in numbers.items()
    }
    by_image = np.bincount(truth.images, objects - recalled, len(truth))
    return Mistakes(by_type, by_image, proposals.subset(np.unique(closest[objects & is_near])))


def least_scores(truth: Split, a: DetectionMatches, b: DetectionMatches) -> tuple[float, float]:
    """The thresholds with the best F1, since no fixed one suits every detector's scores.

    B takes A's unless that suits it badly. Then an image whose boxes stayed shows no change.
    """
    best_of_a, best_of_b = (_best_threshold(truth, matches) for matches in (a, b))
    is_suited = _f1_from(truth, b, best_of_a) >= _NEARLY_BEST * _f1_from(truth, b, best_of_b)
    return best_of_a, best_of_a if is_suited else best_of_b


def _cost_of_unfound_classes(truth: Split, matches: DetectionMatches) -> float:
    """TIDE mends a miss by taking the object away, which gains nothing in a class with no hit.

    Losing a whole class would then cost nothing. Here its missed objects count as found instead.
    """
    scored = np.unique(truth.labels[~truth.crowd])
    unfound = np.setdiff1d(scored, matches.detections.labels[matches.hits[:, 0]])
    if not len(unfound):
        return 0.0
    is_misplaced = best_overlaps(truth, matches.detections, by_class=True)[0] >= _BACKGROUND_IOU
    is_misnamed = best_overlaps(truth, matches.detections, by_class=False)[0] >= _FOUND_IOU
    is_missed = ~is_misplaced & ~is_misnamed
    shares = [is_missed[~truth.crowd & (truth.labels == label)].mean() for label in unfound]
    return float(100 * sum(shares) / len(scored))


def _best_threshold(truth: Split, matches: DetectionMatches) -> float:
    scores = matches.detections.scores
    if not len(scores):
        return 0.0
    order = np.argsort(-scores, kind="stable")
    f1 = _f1(truth, matches.hits[order, 0].cumsum(), (~matches.ignored[order, 0]).cumsum())
    ends_a_tie = np.append(np.diff(scores[order]) != 0, True)
    return float(scores[order][np.argmax(np.where(ends_a_tie, f1, -1))])


def _f1_from(truth: Split, matches: DetectionMatches, least_score: float) -> float:
    kept = matches.detections.scores >= least_score
    return float(_f1(truth, matches.hits[kept, 0].sum(), (~matches.ignored[kept, 0]).sum()))


def _f1(truth: Split, hits: Array, detections: Array) -> Array:
    return 2 * hits / (detections + (~truth.crowd).sum())
