"""The one reader of a result file and the ground truth that it is scored against."""

from dataclasses import dataclass
from pathlib import Path

from repro.data.box_checks import check_convention, check_crowd_classes, check_empty_boxes
from repro.data.coco import read_annotations
from repro.data.problems import Problems
from repro.data.results import read_result_file
from repro.data.split import Array, Detections, Split
from repro.errors import InputError
from repro.metrics.caps import Caps, caps_for
from repro.metrics.cautions import cautions, images_with_results
from repro.metrics.lvis import apply_lvis_rules
from repro.metrics.misreading.search import find_misreadings


@dataclass(frozen=True)
class ScoredResults:
    truth: Split
    detections: Detections
    notes: list[str]  # what was repaired or left out, and what else limits the score
    images_with_results: Array  # in the file, whether or not LVIS's rules count those results

    @property
    def caps(self) -> Caps:
        return caps_for(self.truth)


def read_scored(truth: Path, results: Path, *, proposals: bool) -> ScoredResults:
    """`truth` is a COCO file, or a data set in any layout, whose validation split is taken.

    Raises InputError unless the results can be scored against it as they are.
    """
    problems = Problems()
    split = read_annotations(truth, problems=problems)
    check_convention(split, truth, problems)
    problems.raise_errors()
    check_empty_boxes(split, truth, problems)
    check_crowd_classes(split, truth, problems)

    result_file = read_result_file(results, split, problems, proposals=proposals)
    # A misreading comes first, because it explains ids that the truth does not list.
    if faults := find_misreadings(split, result_file, (truth, results), proposals=proposals):
        raise InputError("\n".join(faults))
    problems.raise_errors()

    detections = result_file.detections()
    notes = [*problems.notes(), *cautions(split, detections, proposals=proposals)]
    covered = images_with_results(detections)
    if not proposals:
        split, detections = apply_lvis_rules(split, detections)
    return ScoredResults(split, detections, notes, covered)
