"""COCO's own statistics, from hotcoco for speed or from pycocotools, the reference."""

import io
import itertools
from contextlib import redirect_stdout
from typing import Any, Literal

import hotcoco
import numpy as np
lazy from pycocotools.coco import COCO
lazy from pycocotools.cocoeval import COCOeval

from repro.data.split import Array, Detections, Split
from repro.metrics.caps import COCO_CAPS, Caps, caps_for
from repro.metrics.lvis import apply_lvis_rules
from repro.metrics.recall import SIZE_BUCKETS, Scores

Scorer = Literal["hotcoco", "pycocotools"]
DETECTIONS_CAP = COCO_CAPS.detections
_SIZES = list(enumerate(SIZE_BUCKETS, start=1))  # the evaluators put all sizes at 0


class Precision:
    """Detections, matched within each class. Unless they are given, the caps fit the truth."""

    def __init__(
        self,
        truth: Split,
        detections: Detections,
        scorer: Scorer = "hotcoco",
        caps: Caps | None = None,
    ) -> None:
        self.classes: list[str] = truth.classes.tolist()
        self.caps = caps or caps_for(truth)
        truth, detections = apply_lvis_rules(truth, detections)
        # [IoU thresholds, recall steps, classes, sizes, caps], and the same without recall steps
        self.precision, self.recall = _accumulate(
            truth, detections, [1, 10, self.caps.detections], scorer, by_class=True
        )

    def scores(self) -> Scores:
        """COCO's twelve statistics, in its order."""
        precision = self.precision[..., -1]
        return {
            "AP": _mean(precision[..., 0]),
            "AP50": _mean(precision[0, ..., 0]),
            "AP75": _mean(precision[5, ..., 0]),
            **{f"AP{size}": _mean(precision[..., index]) for index, size in _SIZES},
            "AR1": _mean(self.recall[..., 0, 0]),
            "AR10": _mean(self.recall[..., 0, 1]),
            "AR100": _mean(self.recall[..., 0, 2]),
            **{f"AR{size}": _mean(self.recall[..., index, 2]) for index, size in _SIZES},
        }

    def per_class(self) -> list[tuple[str, float | None]]:
        return [
            (name, _mean(self.precision[:, :, index, 0, -1]))
            for index, name in enumerate(self.classes)
        ]

    def curve(self, threshold: int) -> list[float]:
        """Precision in points, averaged over classes, at recall 0, 0.01, ... 1, for the IoU
        threshold of that index."""
        return [_mean(step) or 0.0 for step in self.precision[threshold, :, :, 0, -1]]


def coco_recall(
    truth: Split, proposals: Detections, scorer: Scorer = "hotcoco", caps: Caps | None = None
) -> Scores:
    """Proposal AR with COCO's matching: from the best score down, each proposal takes its best
    free object."""
    counts = [100, (caps or caps_for(truth)).proposals]
    _, recall = _accumulate(truth, proposals, counts, scorer, by_class=False)
    return {
        "AR100": _mean(recall[..., 0, 0]),
        "AR1000": _mean(recall[..., 0, 1]),
        **{f"AR1000{size}": _mean(recall[..., index, 1]) for index, size in _SIZES},
    }


def evaluated(
    truth: Split,
    detections: Detections,
    caps: list[int],
    scorer: Scorer,
    *,
    by_class: bool,
    by_size: bool = True,
) -> Any:
    """The library's evaluator, with every image matched."""
    # Everything is renumbered from 1: the evaluators read id 0 as "no match", and pass ids through
    # floats.
    images = [
        {"id": id_, "height": height, "width": width}
        for id_, (height, width) in enumerate(truth.sizes.tolist(), start=1)
    ]
    class_count = len(truth.classes) if by_class else 1
    categories = [{"id": label + 1, "name": str(label)} for label in range(class_count)]

    def class_ids(labels: Array) -> Array:
        return labels + 1 if by_class else np.ones_like(labels)

    objects = truth.images + 1, class_ids(truth.labels), truth.xywh, truth.areas, truth.crowd
    rows = np.column_stack(
        [detections.images + 1, detections.xywh, detections.scores, class_ids(detections.labels)]
    )
    make_evaluator = _hotcoco if scorer == "hotcoco" else _pycocotools
    with redirect_stdout(io.StringIO()):
        evaluation = make_evaluator(images, categories, objects, rows)
        evaluation.params.maxDets = caps
        if not by_size:
            evaluation.params.areaRng = evaluation.params.areaRng[:1]
            evaluation.params.areaRngLbl = ["all"]
        evaluation.evaluate()
    return evaluation


def _mean(values: Array) -> float | None:
    defined = values[values > -1]  # COCO writes -1 where there is no object
    return 100 * float(defined.mean()) if defined.size else None


def _accumulate(
    truth: Split, detections: Detections, caps: list[int], scorer: Scorer, *, by_class: bool
) -> tuple[Array, Array]:
    evaluation = evaluated(truth, detections, caps, scorer, by_class=by_class)
    with redirect_stdout(io.StringIO()):
        evaluation.accumulate()
    statistics = evaluation.eval
    return np.asarray(statistics["precision"]), np.asarray(statistics["recall"])


def _hotcoco(
    images: list[Any], categories: list[Any], objects: tuple[Array, ...], rows: Array
) -> Any:
    owners, labels, boxes, areas, crowd = objects
    truth = hotcoco.COCO.from_arrays(
        images, categories, owners, labels, boxes, area=areas, iscrowd=crowd
    )
    return hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")


def _pycocotools(
    images: list[Any], categories: list[Any], objects: tuple[Array, ...], rows: Array
) -> Any:
    keys = "id", "image_id", "category_id", "bbox", "area", "iscrowd"
    records = zip(itertools.count(1), *(column.tolist() for column in objects))
    annotations = [dict(zip(keys, values, strict=True)) for values in records]
    truth = COCO()
    truth.dataset = {"images": images, "categories": categories, "annotations": annotations}
    truth.createIndex()
    return COCOeval(truth, truth.loadRes(rows) if len(rows) else COCO(), "bbox")
