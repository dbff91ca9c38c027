"""Everything that is kept about a run's predictions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from pydantic import BaseModel

from repro.code_digest import imported_code
from repro.data.split import Array, Detections, Split
from repro.metrics.by_image import resampled_counts, weighted_precision, weighted_recall
from repro.metrics.caps import caps_for
from repro.metrics.coco import Precision, Scorer
from repro.metrics.lvis import apply_lvis_rules
from repro.metrics.recall import PROPOSAL_COUNTS, BestPairRecall, Scores

_RESAMPLES = 200
_RESAMPLES_AT_ONCE = 50  # bounds memory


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
) -> Summary:
    """With what verdicts need. `at_start` is the untrained model's answer on `start_images`."""
    summary = summarise(truth, detections, proposals=proposals, scorer=scorer)
    more = {"headline": _resampled(truth, detections, proposals)}
    if at_start is not None:
        images = np.array(start_images)
        at_end = detections.subset(np.isin(detections.images, images))
        at_end = replace(at_end, images=np.searchsorted(images, at_end.images))
        subset = truth.subset(images)
        more["gain"] = _resampled(subset, at_end, proposals) - _resampled(
            subset, at_start, proposals
        )
    rounded = {name: scores.round(3).tolist() for name, scores in more.items()}
    return summary.model_copy(update={"scorer": scorer_version(scorer), **rounded})


def _resampled(truth: Split, detections: Detections, proposals: bool) -> Array:
    """[1 + resamples]"""
    counts = [np.ones(len(truth)), *resampled_counts(len(truth), _RESAMPLES)]
    if proposals:
        score = weighted_recall(truth, detections)
    else:
        score = weighted_precision(*apply_lvis_rules(truth, detections))
    chunks = np.array_split(np.array(counts, dtype=np.int32), _RESAMPLES // _RESAMPLES_AT_ONCE)
    return np.concatenate([score(chunk) for chunk in chunks])
