"""COCO result files of a realistic size, with boxes scattered around the real objects."""

import json
from pathlib import Path

import numpy as np

from repro.data.proposals import scattered_boxes
from repro.data.split import Detections, ImageDetections, Split


def write_results(file: Path, split: Split, count: int, every: int = 1, seed: int = 0) -> None:
    """`count` boxes on one image in `every`."""
    rng = np.random.default_rng(seed)
    found = []
    for image in range(len(split)):
        boxes = count if image % every == 0 else 0
        _, present = split.objects(image)
        labels = rng.choice([*present, *rng.integers(len(split.classes), size=8)], boxes)
        scores = rng.random(boxes)
        found.append(ImageDetections(scattered_boxes(split, image, boxes), scores, labels))
    results = Detections.collect(found)
    rounded = Detections(
        results.images, results.xywh.round(2), results.scores.round(6), results.labels
    )
    file.write_text(json.dumps(rounded.as_coco(split.image_ids, split.class_ids)))
