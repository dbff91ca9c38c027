"""A run's scores on a few validation images, at steps from its first to its last."""

import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from repro.backend import ranks, run_files
from repro.backend.spec import RunSpec
from repro.data.split import Detections, ImageDetections, Split
from repro.files import write_text

type Score = Callable[[Split, Detections], Mapping[str, float | None]]


class ValidationLog:
    """Every rank keeps one, and only the first rank's writes."""

    def __init__(self, spec: RunSpec, val: Split, score: Score) -> None:
        self._file = spec.folder / run_files.VALIDATION
        self._truth = val.subset(np.array(spec.curve_images, dtype=np.int64))
        self._score = score

    def add(self, step: int, answers: Sequence[ImageDetections]) -> None:
        """Lines of this step and of later ones are from before a restart, and are dropped."""
        if ranks.rank() > 0:
            return
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        lines = [line for line in lines if json.loads(line)["step"] < step]
        scores = self._score(self._truth, Detections.collect(answers))
        rounded = {name: score and round(score, 3) for name, score in scores.items()}
        lines.append(json.dumps({"step": step, "images": len(self._truth), **rounded}))
        write_text(self._file, "\n".join(lines) + "\n")
