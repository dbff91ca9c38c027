"""`compare` beside one `score`, as whole commands: `python benchmarks/compare.py ANNOTATION_FILE`.

The results are made up around the real objects: 100 detections an image, or 1,000 proposals on
every fifth image. The target is under ten times one `score`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from made_up_results import write_results

from repro.data.coco import read_annotations

REPEATS = 3


def seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "repro", *map(str, arguments)]
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


truth = Path(sys.argv[1])
split = read_annotations(truth)
with tempfile.TemporaryDirectory() as scratch:
    files = [Path(scratch, "a.json"), Path(scratch, "b.json")]
    for metric, count, every, flags in (("AP", 100, 1, []), ("AR", 1000, 5, ["--proposals"])):
        for seed, file in enumerate(files):
            write_results(file, split, count, every, seed)
        scoring, comparing = [], []
        for _ in range(REPEATS):
            scoring.append(seconds("score", truth, files[0], *flags))
            comparing.append(seconds("compare", *files, "--truth", truth, "--out", scratch, *flags))
        ratio = statistics.median(comparing) / statistics.median(scoring)
        print(f"{metric}: score {summary(scoring)}; compare {summary(comparing)}; {ratio:.1f}x")
