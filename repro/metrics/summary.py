"""Everything that is kept about a run's predictions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from repro.code_digest import imported_code
from repro.data.split import Array, Detections, Split
from repro.metrics.by_image import (
    Weighted,
    resampled_counts,
    weighted_precision,
    weighted_precision_at_50,
    weighted_recall,
)
from repro.metrics.by_size import RecallBySize, recall_by_size
from repro.metrics.caps import caps_for
from repro.metrics.coco import Precision, Scorer
from repro.metrics.lvis import apply_lvis_rules
from repro.metrics.recall import PROPOSAL_COUNTS, BestPairRecall, Scores

_RESAMPLES = 200
_RESAMPLES_AT_ONCE = 50  # bounds memory
type _Weigher = Callable[[Split, Detections], Weighted]
# The metrics that get an interval. The first of each is the headline.
_OF_PROPOSALS: dict[str, _Weigher] = {
    "AR1000": weighted_recall,
    "AR1000s": partial(weighted_recall, size="s"),
}
_OF_DETECTIONS: dict[str, _Weigher] = {
    "AP": weighted_precision,
    "AP50": weighted_precision_at_50,
    "APs": partial(weighted_precision, size="s"),
}


class Summary(BaseModel, frozen=True):
    scores: Scores
    curves: dict[str, list[float]]
    per_class: list[tuple[str, float | None]] = []
    caps: str = ""  # how many boxes of an image count, unless as many as in COCO
    scorer: str = ""  # changes with the scoring code, so that stored predictions are scored again
    # Each of these is AR1000 or AP on the images as they are, and then on each resample of them.
    # Runs on one split get the same resamples, so their lists can be subtracted.
    headline: list[float] = []
    gain: list[float] = []  # over the weights that the run started from
    resampled: dict[str, list[float]] = {}  # the same for the other metrics that claims name
    # Of proposals only:
    by_size: RecallBySize | None = None
    missed_classes: list[str] = []  # of whose objects none is found

    def resamples(self, metric: str) -> list[float]:
        """[1 + resamples], or empty if the run was stored without them."""
        return self.headline if metric in {"AR1000", "AP"} else self.resampled.get(metric, [])


@cache
def scorer_version(scorer: Scorer) -> str:
    return f"{scorer}-{imported_code(__name__).digest()}"


def summarise(
    truth: Split, detections: Detections, *, proposals: bool, scorer: Scorer = "hotcoco"
) -> Summary:
    caps = caps_for(truth)
    if proposals:
        recall = BestPairRecall(truth, detections)
        curves = {
            "recall_by_iou": recall.by_threshold(caps.proposals),
            "recall_by_count": [recall.average(count) or 0.0 for count in PROPOSAL_COUNTS],
        }
        return Summary(scores=recall.scores(), curves=curves, caps=caps.label())
    precision = Precision(*apply_lvis_rules(truth, detections), scorer)
    curves = {"precision_at_50": precision.curve(0), "precision_at_75": precision.curve(5)}
    return Summary(
        scores=precision.scores(), curves=curves, per_class=precision.per_class(), caps=caps.label()
    )


def summarise_run(
    truth: Split,
    detections: Detections,
    start_images: Sequence[int],
    at_start: Detections | None,
    *,
    proposals: bool,
    scorer: Scorer,
    levels: Array | None = None,
) -> Summary:
    """With what verdicts and pictures need.

    `at_start` is the untrained model's answer on `start_images`. `levels` [D] has the pyramid level
    that made each proposal, such as 2 for P2.
    """
    summary = summarise(truth, detections, proposals=proposals, scorer=scorer)
    headline, *others = _OF_PROPOSALS if proposals else _OF_DETECTIONS
    more: dict[str, Any] = {
        "scorer": scorer_version(scorer),
        "headline": _rounded(_resampled(truth, detections, headline)),
        "resampled": {
            metric: _rounded(_resampled(truth, detections, metric))
            for metric in others
            if summary.scores[metric] is not None
        },
    }
    if at_start is not None:
        images = np.array(start_images)
        at_end = detections.subset(np.isin(detections.images, images))
        at_end = replace(at_end, images=np.searchsorted(images, at_end.images))
        subset = truth.subset(images)
        after, before = (_resampled(subset, boxes, headline) for boxes in (at_end, at_start))
        more["gain"] = _rounded(after - before)
    if proposals:
        recalled, finders = BestPairRecall(truth, detections).by_object()
        more["by_size"] = recall_by_size(truth, recalled, finders, levels)
        missed = np.setdiff1d(truth.labels[~truth.crowd], truth.labels[recalled > 0])
        more["missed_classes"] = truth.classes[missed].tolist()
    return summary.model_copy(update=more)


def _resampled(truth: Split, detections: Detections, metric: str) -> Array:
    """[1 + resamples]"""
    counts = [np.ones(len(truth)), *resampled_counts(len(truth), _RESAMPLES)]
    if metric in _OF_PROPOSALS:
        score = _OF_PROPOSALS[metric](truth, detections)
    else:
        score = _OF_DETECTIONS[metric](*apply_lvis_rules(truth, detections))
    chunks = np.array_split(np.array(counts, dtype=np.int32), _RESAMPLES // _RESAMPLES_AT_ONCE)
    return np.concatenate([score(chunk) for chunk in chunks])


def _rounded(scores: Array) -> list[float]:
    return scores.round(3).tolist()
