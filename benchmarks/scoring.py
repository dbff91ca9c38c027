"""Scoring beside pycocotools, from the files to the numbers.

    python benchmarks/scoring.py ANNOTATION_FILE

The results are made up around the real objects: 100 detections an image, and 1,000 proposals on
every fifth image. They score low, so our time includes the whole search for a misreading.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from made_up_results import write_results
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from repro.data.coco import read_annotations
from repro.harness.score import score_results

# Name, the matching of proposals, boxes an image, and on one image in how many
CASES = [
    ("AP", None, 100, 1),
    ("AR by best pairs", "best-pair", 1000, 5),
    ("AR as in COCO", "coco", 1000, 5),
]


def pycocotools(truth: Path, results: Path, proposals: bool) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(truth)
        evaluation = COCOeval(coco, coco.loadRes(str(results)), "bbox")
        if proposals:
            evaluation.params.useCats = 0
            evaluation.params.maxDets = [100, 1000]
        evaluation.evaluate()
        evaluation.accumulate()


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def main(truth: Path, results: Path) -> None:
    split = read_annotations(truth)
    reference_times = {}  # both matchings are set against one run of pycocotools
    for name, matching, count, every in CASES:
        if count not in reference_times:
            write_results(results, split, count, every)
            reference_times[count] = seconds(pycocotools, truth, results, matching is not None)
        reference = reference_times[count]
        repeats = [seconds(score_results, truth, results, matching, "hotcoco") for _ in range(3)]
        fastest, median, slowest = sorted(repeats)
        print(
            f"{name}: pycocotools {reference:.1f} s; ours {median:.2f} s "
            f"({fastest:.2f} to {slowest:.2f}), {reference / median:.0f}x"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch, "results.json"))
