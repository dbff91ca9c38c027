"""Scoring beside the usual tools, from the files to the numbers: `python benchmarks/scoring.py ANNOTATION_FILE`.

The results are made up around the real objects: 100 detections an image, and 1,000 proposals on every fifth image.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from repro.data.coco import read_annotations, read_results
from repro.data.proposals import scattered_boxes
from repro.data.split import Detections, Found
from repro.metrics.coco import Precision, coco_recall
from repro.metrics.recall import BestPairRecall

truth = Path(sys.argv[1])
split, rng = read_annotations(truth), np.random.default_rng(0)


def write_results(file: Path, count: int, every: int) -> None:
    found = []
    for image in range(len(split)):
        own = count * (image % every == 0)
        labels = rng.choice([*split.objects(image)[1], *rng.integers(len(split.classes), size=8)], own)
        found.append(Found(scattered_boxes(split, image, own), rng.random(own), labels))
    results = Detections.collect(found)
    rounded = Detections(results.images, results.xywh.round(2), results.scores.round(6), results.labels)
    file.write_text(json.dumps(rounded.as_coco(split.image_ids, split.class_ids)))


def pycocotools(file: Path, proposals: bool) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(truth)
        evaluation = COCOeval(coco, coco.loadRes(str(file)), "bbox")
        if proposals:
            evaluation.params.useCats, evaluation.params.maxDets = 0, [100, 1000]
        evaluation.evaluate()
        evaluation.accumulate()


with tempfile.TemporaryDirectory() as scratch:
    file = Path(scratch, "results.json")
    for flags, scorer in (
        ([], Precision),
        (["--proposals"], BestPairRecall),
        (["--proposals", "--matching=coco"], None),
    ):
        times = [time.perf_counter()]
        if scorer:
            write_results(file, *((1000, 5) if flags else (100, 1)))
            times = [time.perf_counter()]
            pycocotools(file, proposals=bool(flags))
            usual = time.perf_counter() - times[0]
        times = [time.perf_counter()]
        annotations = read_annotations(truth)
        results = read_results(file, annotations, proposals=bool(flags))
        times.append(time.perf_counter())
        scorer(annotations, results).scores() if scorer else coco_recall(annotations, results)
        times.append(time.perf_counter())
        subprocess.run([sys.executable, "-m", "repro", "score", truth, file, *flags], capture_output=True, check=True)
        reading, scoring, command = np.diff([*times, time.perf_counter()])
        print(
            f"score {' '.join(flags)}: pycocotools {usual:.1f} s; ours {reading:.2f} s reading and {scoring:.2f} s "
            f"scoring, {usual / (reading + scoring):.0f}x; the whole command {command:.2f} s"
        )
