"""What does this result file score?"""

from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from repro.harness.result_files import read_scored
from repro.metrics.caps import Caps
from repro.metrics.cautions import images_without_results, object_counts
from repro.metrics.coco import Precision, Scorer, coco_recall
from repro.metrics.recall import BestPairRecall, Scores, recall_on_part

# A detector finds nothing in a few images. Past this share, it probably was not run on them.
_SHARE_WITHOUT_RESULTS = 0.1


class PartScores(NamedTuple):
    images: int
    scores: Scores


class ScoreAnswer(NamedTuple):
    images: int
    scores: Scores
    per_class: list[tuple[str, float | None]]
    on_images_with_results: PartScores | None
    caps: Caps
    notes: list[str]


def score_results(
    truth_path: Path,
    results_path: Path,
    matching: Literal["best-pair", "coco"] | None,
    scorer: Scorer,
) -> ScoreAnswer:
    """With a `matching`, the results are proposals."""
    scored = read_scored(truth_path, results_path, proposals=matching is not None)
    truth, found, caps = scored.truth, scored.detections, scored.caps
    per_class = []
    if matching == "best-pair":
        scores = BestPairRecall(truth, found).scores()
    elif matching == "coco":
        scores = coco_recall(truth, found, scorer)
    else:
        precision = Precision(truth, found, scorer)
        scores = precision.scores()
        per_class = precision.per_class()

    part_scores = None
    covered = scored.images_with_results
    missed = images_without_results(truth, covered)
    if len(covered) and len(missed) / len(truth) > _SHARE_WITHOUT_RESULTS:
        part = truth.subset(covered)
        if matching:
            part_scores = PartScores(len(part), recall_on_part(scores, truth, part))
        else:
            in_part = replace(found, images=np.searchsorted(covered, found.images))
            part_scores = PartScores(len(part), Precision(part, in_part, scorer, caps).scores())
    notes = [*scored.notes, object_counts(truth)]
    return ScoreAnswer(len(truth), scores, per_class, part_scores, caps, notes)
