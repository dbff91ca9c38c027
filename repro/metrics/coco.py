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
from repro.metrics.recall import SIZE_BUCKETS, Scores

Scorer = Literal["hotcoco", "pycocotools"]
DETECTIONS_CAP = 100  # of each class in an image


class Precision:
    """Detections, matched within each class. The best 100 of each image and class count."""

    def __init__(self, truth: Split, detections: Detections, scorer: Scorer = "hotcoco") -> None:
        self.classes: list[str] = truth.classes.tolist()
        # [IoU thresholds, recall steps, classes, sizes, caps], and the same without recall steps
        self.precision, self.recall = _accumulate(
            truth, detections, [1, 10, DETECTIONS_CAP], scorer, by_class=True
        )

    def scores(self) -> Scores:
        """COCO's twelve statistics, in its order."""
        precision, recall, sizes = (
            self.precision[..., -1],
            self.recall,
            list(enumerate(SIZE_BUCKETS, start=1)),
        )
        return {
            "AP": _mean(precision[..., 0]),
            "AP50": _mean(precision[0, ..., 0]),
            "AP75": _mean(precision[5, ..., 0]),
            **{f"AP{size}": _mean(precision[..., index]) for index, size in sizes},
            **{f"AR{cap}": _mean(recall[..., 0, index]) for index, cap in enumerate((1, 10, 100))},
            **{f"AR{size}": _mean(recall[..., index, -1]) for index, size in sizes},
        }

    def per_class(self) -> list[tuple[str, float | None]]:
        return [
            (name, _mean(self.precision[:, :, index, 0, -1]))
            for index, name in enumerate(self.classes)
        ]

    def curve(self, threshold: int) -> list[float]:
        """Precision in points, averaged over classes, at recall 0, 0.01, ... 1 for one of the IoU thresholds."""
        return [_mean(step) or 0.0 for step in self.precision[threshold, :, :, 0, -1]]


def coco_recall(truth: Split, proposals: Detections, scorer: Scorer = "hotcoco") -> Scores:
    """Proposal AR with COCO's matching: from the best score down, each proposal takes its best free object."""
    recall = _accumulate(truth, proposals, [100, 1000], scorer, by_class=False)[1]
    by_size = {
        f"AR1000{size}": _mean(recall[..., index, 1])
        for index, size in enumerate(SIZE_BUCKETS, start=1)
    }
    return {"AR100": _mean(recall[..., 0, 0]), "AR1000": _mean(recall[..., 0, 1]), **by_size}


def _mean(values: Array) -> float | None:
    defined = values[values > -1]  # COCO writes -1 where there is no object
    return 100 * float(defined.mean()) if defined.size else None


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
    # Everything is renumbered from 1: the evaluators read id 0 as "no match", and pass ids through floats.
    images = [
        {"id": image + 1, "height": h, "width": w}
        for image, (h, w) in enumerate(truth.sizes.tolist())
    ]
    categories = [
        {"id": k + 1, "name": str(k)} for k in range(len(truth.classes) if by_class else 1)
    ]
    objects = truth.images + 1, truth.labels * by_class + 1, truth.xywh, truth.areas, truth.crowd
    rows = np.column_stack(
        [
            detections.images + 1,
            detections.xywh,
            detections.scores,
            detections.labels * by_class + 1,
        ]
    )
    with redirect_stdout(io.StringIO()):
        evaluation = (_hotcoco if scorer == "hotcoco" else _pycocotools)(
            images, categories, objects, rows
        )
        evaluation.params.maxDets = caps
        if not by_size:
            evaluation.params.areaRng, evaluation.params.areaRngLbl = (
                evaluation.params.areaRng[:1],
                ["all"],
            )
        evaluation.evaluate()
    return evaluation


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

    keys, truth = ("id", "image_id", "category_id", "bbox", "area", "iscrowd"), COCO()
    columns = zip(itertools.count(1), *(column.tolist() for column in objects))
    annotations = [dict(zip(keys, values, strict=True)) for values in columns]
    truth.dataset = {"images": images, "categories": categories, "annotations": annotations}
    truth.createIndex()
    return COCOeval(truth, truth.loadRes(rows) if len(rows) else COCO(), "bbox")
