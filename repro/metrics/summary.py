"""Everything that is kept about a run's predictions."""

from pathlib import Path

from pydantic import BaseModel

from repro.data.split import Detections, Split
from repro.files import source_digest
from repro.metrics.coco import Precision, Scorer
from repro.metrics.recall import PROPOSAL_COUNTS, BestPairRecall, Scores


class Summary(BaseModel, frozen=True):
    scores: Scores
    curves: dict[str, list[float]]
    per_class: list[tuple[str, float | None]] = []
    scorer: str  # changes with the scoring code, so that stored predictions are scored again


def scorer_version(scorer: Scorer) -> str:
    return f"{scorer}-{source_digest(Path(__file__).parent)}"


def summarise(
    truth: Split, found: Detections, *, proposals: bool, scorer: Scorer = "hotcoco"
) -> Summary:
    if proposals:
        recall = BestPairRecall(truth, found)
        by_count = [recall.average(count) or 0.0 for count in PROPOSAL_COUNTS]
        curves = {"recall_by_iou": recall.by_threshold(1000), "recall_by_count": by_count}
        return Summary(scores=recall.scores(), curves=curves, scorer=scorer_version(scorer))
    precision = Precision(truth, found, scorer)
    curves = {"precision_at_50": precision.curve(0), "precision_at_75": precision.curve(5)}
    return Summary(
        scores=precision.scores(),
        curves=curves,
        per_class=precision.per_class(),
        scorer=scorer_version(scorer),
    )
