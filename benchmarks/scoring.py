"""Scoring beside the usual tools, from the files to the numbers: `python benchmarks/scoring.py ANNOTATION_FILE`.

The results are made up around the real objects: 100 detections an image, and 1,000 proposals on every fifth image.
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

from repro.data.coco import read_annotations, read_results
from repro.data.split import Detections, Split
from repro.metrics.coco import Precision, coco_recall
from repro.metrics.recall import BestPairRecall

truth = Path(sys.argv[1])
split = read_annotations(truth)


def pycocotools(file: Path, proposals: bool) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(truth)
        evaluation = COCOeval(coco, coco.loadRes(str(file)), "bbox")
        if proposals:
            evaluation.params.useCats, evaluation.params.maxDets = 0, [100, 1000]
        evaluation.evaluate()
        evaluation.accumulate()


def ours(file: Path, proposals: bool, score: Callable[[Split, Detections], object]) -> None:
    annotations = read_annotations(truth)
    score(annotations, read_results(file, annotations, proposals=proposals))


def seconds(work: Callable[..., None], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


SCORERS = {
    "AP": lambda *given: Precision(*given).scores(),
    "AR by best pairs": lambda *given: BestPairRecall(*given).scores(),
    "AR as in COCO": coco_recall,
}
with tempfile.TemporaryDirectory() as scratch:
    file = Path(scratch, "results.json")
    for proposals, names in ((False, ["AP"]), (True, ["AR by best pairs", "AR as in COCO"])):
        write_results(file, split, *((1000, 5) if proposals else (100, 1)))
        own = {
            name: [seconds(ours, file, proposals, SCORERS[name]) for _ in range(3)]
            for name in names
        }
        usual = seconds(pycocotools, file, proposals)
        for name, repeats in own.items():
            median, spread = sorted(repeats)[1], f"{min(repeats):.2f} to {max(repeats):.2f}"
            print(
                f"{name}: pycocotools {usual:.1f} s; ours {median:.2f} s ({spread}), {usual / median:.0f}x"
            )
