"""Where two sets of boxes on the same images differ. Differences are B less A."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from repro.data.split import Array, Detections, Split
from repro.metrics.by_image import WeightedScores, resampled_counts, weighted_scores
from repro.metrics.caps import caps_for
from repro.metrics.coco import evaluated
from repro.metrics.lvis import apply_lvis_rules
from repro.metrics.matches import DetectionMatches, Matches, ProposalMatches, match_boxes
from repro.metrics.mistakes import Mistakes, detection_mistakes, least_scores, proposal_mistakes
from repro.metrics.recall import IOU_THRESHOLDS, BestPairRecall, Scores
from repro.metrics.significance import Change, resampled_change

RESAMPLES = 400
FEWEST_IMAGES = 5  # for an interval: fewer all move one way by chance too often
COCO_SIZES = (32.0, 96.0)
_LARGEST_SIDE = 1e5  # as in COCO


class Difference(NamedTuple):
    """One score of A and of B, in points. It is None where there is no such object."""

    name: str
    objects: int
    a: float | None
    b: float | None
    low: float | None = None  # the ends of the difference's interval
    high: float | None = None

    @property
    def change(self) -> float | None:
        return None if self.a is None or self.b is None else self.b - self.a

    @property
    def verdict(self) -> Literal["better", "worse", "same", "unclear"] | None:
        if self.low is None or self.high is None:
            return None
        if self.low == self.high == 0:
            return "same"
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "unclear"


@dataclass(frozen=True)
class Breakdown:
    truth: Split
    proposals: bool
    overall: list[Difference]  # the headline first
    by_class: list[Difference]  # of the classes that have objects, from the largest loss on
    by_size: list[Difference]
    mistakes: tuple[Mistakes, Mistakes]

    @property
    def headline(self) -> Difference:
        return self.overall[0]

    def changed_images(self, count: int) -> list[int]:
        """Those whose number of errors changed most, if at all."""
        a, b = self.mistakes
        change = abs(b.by_image - a.by_image).round(6)
        most_first = np.argsort(-change, kind="stable")[:count]
        return most_first[change[most_first] > 0].tolist()


class _Analysis(NamedTuple):
    """Of one set of boxes."""

    scores: Scores
    by_size: list[float | None]
    mistakes: Mistakes


def resampled_scores(truth: Split, a: Matches, b: Matches) -> list[WeightedScores]:
    """Of A and of B: first on the images as they are, then on each of the same resamples."""
    as_they_are = np.ones((1, len(truth)), dtype=np.int32)
    counts = np.vstack([as_they_are, resampled_counts(len(truth), RESAMPLES)])
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(weighted_scores, truth, counts=counts), (a, b)))


def paired_resamples(a: Array, b: Array) -> Change:
    """From one score of A and of B, as `resampled_scores` gives them."""
    changes = (b - a).round(9)  # or rounding could make equal scores differ with certainty
    resampled = changes[1:][~np.isnan(changes[1:])]
    return resampled_change(float(changes[0]), resampled.tolist())


def break_down(
    truth: Split,
    a: Detections,
    b: Detections,
    *,
    proposals: bool,
    sizes: Sequence[float] = COCO_SIZES,
) -> Breakdown:
    """`sizes` are the rising borders of the size bins, as the square root of an area."""
    bins = list(pairwise([0, *sizes, _LARGEST_SIDE]))
    areas = [(low**2, high**2) for low, high in bins]
    matches_a, matches_b = (match_boxes(truth, found, proposals=proposals) for found in (a, b))
    resampled_a, resampled_b = resampled_scores(truth, matches_a, matches_b)
    match matches_a, matches_b:
        case DetectionMatches(), DetectionMatches():
            least_a, least_b = least_scores(truth, matches_a, matches_b)
            analysis_a = _analyse_detections(truth, matches_a, areas, least_a)
            analysis_b = _analyse_detections(truth, matches_b, areas, least_b)
        case ProposalMatches(), ProposalMatches():
            analysis_a = _analyse_proposals(truth, a, matches_a.recalled, areas)
            analysis_b = _analyse_proposals(truth, b, matches_b.recalled, areas)

    objects = ~truth.crowd
    headline, *other_metrics = analysis_a.scores
    overall = [_paired(headline, truth.images[objects], resampled_a.overall, resampled_b.overall)]
    overall += [
        Difference(name, int(objects.sum()), analysis_a.scores[name], analysis_b.scores[name])
        for name in other_metrics
    ]
    by_class = [
        _paired(
            str(truth.classes[label]),
            truth.images[objects & (truth.labels == label)],
            resampled_a.by_class[:, label],
            resampled_b.by_class[:, label],
        )
        for label in np.unique(truth.labels[objects])
    ]
    by_class.sort(key=lambda difference: difference.change or 0)
    by_size = [
        Difference(_bin_name(*sides), int(_within(truth, area).sum()), score_a, score_b)
        for sides, area, score_a, score_b in zip(
            bins, areas, analysis_a.by_size, analysis_b.by_size, strict=True
        )
    ]
    mistakes = analysis_a.mistakes, analysis_b.mistakes
    return Breakdown(truth, proposals, overall, by_class, by_size, mistakes)


def _paired(name: str, images: Array, a: Array, b: Array) -> Difference:
    """From the `images` of the objects, and scores as `resampled_scores` gives them."""
    difference = Difference(name, len(images), float(a[0]), float(b[0]))
    if len(np.unique(images)) < FEWEST_IMAGES:
        return difference
    change = paired_resamples(a, b)
    return difference._replace(low=change.low, high=change.high)


def _analyse_detections(
    truth: Split, matches: DetectionMatches, areas: list[tuple[float, float]], least_score: float
) -> _Analysis:
    cap = caps_for(truth).detections
    truth, detections = apply_lvis_rules(truth, matches.detections)
    evaluation = evaluated(truth, detections, [cap], "hotcoco", by_class=True, by_size=False)
    evaluation.params.areaRng = [[0, _LARGEST_SIDE**2], *map(list, areas)]
    evaluation.params.areaRngLbl = ["all", *map(str, areas)]
    with redirect_stdout(io.StringIO()):
        evaluation.evaluate()
        evaluation.accumulate()
    # [IoU thresholds, recall steps, classes, sizes]
    precision = np.asarray(evaluation.eval["precision"])[..., 0]
    scores = {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
    }
    by_size = [_mean(precision[..., index]) for index in range(1, len(areas) + 1)]
    loose_cost = (scores["AP50"] or 0) - (scores["AP75"] or 0)
    mistakes = detection_mistakes(truth, matches, evaluation, least_score, loose_cost)
    return _Analysis(scores, by_size, mistakes)


def _analyse_proposals(
    truth: Split, proposals: Detections, recalled: Array, areas: list[tuple[float, float]]
) -> _Analysis:
    recall = BestPairRecall(truth, proposals)
    cap = recall.caps.proposals
    scores = {"AR1000": recall.average(cap), "AR100": recall.average(100)}
    by_size = []
    for area in areas:
        wanted = _within(truth, area)
        iou = recall.matched(cap, wanted)[1]
        found = (iou[:, None] >= IOU_THRESHOLDS).mean(axis=1).sum()
        by_size.append(float(100 * found / wanted.sum()) if wanted.any() else None)
    return _Analysis(scores, by_size, proposal_mistakes(truth, proposals.best(cap), recalled))


def _mean(values: Array) -> float | None:
    defined = values[values > -1]  # COCO writes -1 where there is no object
    return 100 * float(defined.mean()) if defined.size else None


def _within(truth: Split, area: tuple[float, float]) -> Array:
    """[G] Both ends are included, as in COCO."""
    return ~truth.crowd & (truth.areas >= area[0]) & (truth.areas <= area[1])


def _bin_name(low: float, high: float) -> str:
    if not low:
        return f"up to {high:g} px"
    return f"from {low:g} px" if high == _LARGEST_SIDE else f"{low:g} to {high:g} px"
