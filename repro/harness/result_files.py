"""The one reader of a result file and the ground truth that it is scored against."""

from dataclasses import dataclass
from pathlib import Path

from repro.data.coco import read_annotations, read_results
from repro.data.problems import Problems
from repro.data.split import Detections, Split


@dataclass(frozen=True)
class ScoredResults:
    truth: Split
    detections: Detections
    notes: list[str]  # what was repaired or left out, for the user


def read_scored(truth: Path, results: Path, *, proposals: bool) -> ScoredResults:
    """Raises InputError unless the results can be scored against the truth as they are."""
    problems = Problems()
    split = read_annotations(truth, problems=problems)
    detections = read_results(results, split, proposals=proposals)
    return ScoredResults(split, detections, problems.notes())
