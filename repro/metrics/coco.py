"""COCO's own statistics, from hotcoco for speed or from pycocotools, the reference."""

import io
from contextlib import redirect_stdout
from typing import Any, Literal

import hotcoco
import numpy as np

from repro.data.split import Array, Detections, Split
from repro.metrics.recall import SIZE_BUCKETS, Scores

Scorer = Literal["hotcoco", "pycocotools"]
HEADLINE = ("AP", "AP50", "AP75", "APs", "APm", "APl")


class Precision:
    """Detections, matched within each class. The best 100 of each image and class count."""

    def __init__(self, truth: Split, detections: Detections, scorer: Scorer = "hotcoco") -> None:
        self.classes: list[str] = truth.classes.tolist()
        # [IoU thresholds, recall steps, classes, sizes, caps], and the same without recall steps
        self.precision, self.recall = _accumulate(truth, detections, [1, 10, 100], scorer, by_class=True)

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
        return [(name, _mean(self.precision[:, :, index, 0, -1])) for index, name in enumerate(self.classes)]

    def curve(self, threshold: int) -> list[float]:
        """Precision in points, averaged over classes, at recall 0, 0.01, ... 1 for one of the IoU thresholds."""
        return [_mean(step) or 0.0 for step in self.precision[threshold, :, :, 0, -1]]


def coco_recall(truth: Split, proposals: Detections, scorer: Scorer = "hotcoco") -> Scores:
    """Proposal AR with COCO's matching: from the best score down, each proposal takes its best free object."""
    recall = _accumulate(truth, proposals, [100, 1000], scorer, by_class=False)[1]
    by_size = {f"AR1000{size}": _mean(recall[..., index, 1]) for index, size in enumerate(SIZE_BUCKETS, start=1)}
    return {"AR100": _mean(recall[..., 0, 0]), "AR1000": _mean(recall[..., 0, 1]), **by_size}


def _mean(values: Array) -> float | None:
    defined = values[values > -1]  # COCO writes -1 where there is no object
    return 100 * float(defined.mean()) if defined.size else None


def _accumulate(
    truth: Split, detections: Detections, caps: list[int], scorer: Scorer, *, by_class: bool
) -> tuple[Array, Array]:
    # Everything is renumbered from 1: the evaluators read id 0 as "no match", and pass ids through floats.
    columns = (truth.images, truth.labels * by_class, truth.xywh, truth.areas, truth.crowd)
    objects = enumerate(zip(*(column.tolist() for column in columns), strict=True), start=1)
    dataset = {
        "images": [{"id": image + 1, "height": h, "width": w} for image, (h, w) in enumerate(truth.sizes.tolist())],
        "categories": [{"id": k + 1, "name": str(k)} for k in range(len(truth.classes) if by_class else 1)],
        "annotations": [
            {
                "id": id_,
                "image_id": image + 1,
                "category_id": k + 1,
                "bbox": box,
                "area": area,
                "iscrowd": int(crowd),
            }
            for id_, (image, k, box, area, crowd) in objects
        ],
    }
    rows = np.column_stack(
        [detections.images + 1, detections.xywh, detections.scores, detections.labels * by_class + 1]
    )
    with redirect_stdout(io.StringIO()):
        evaluation = _hotcoco(dataset, rows) if scorer == "hotcoco" else _pycocotools(dataset, rows)
        evaluation.params.maxDets = caps
        evaluation.evaluate()
        evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"]), np.asarray(evaluation.eval["recall"])


def _hotcoco(dataset: dict[str, Any], rows: Array) -> Any:
    truth = hotcoco.COCO(dataset)
    return hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")


def _pycocotools(dataset: dict[str, Any], rows: Array) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = dataset
    truth.createIndex()
    return COCOeval(truth, truth.loadRes(rows) if len(rows) else COCO(), "bbox")
