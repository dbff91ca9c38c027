"""The time that one set's coverage takes, beside MMDetection's generator and assigner.

Usage: python benchmarks/anchors.py ANNOTATION_FILE
"""

from baselines.mmdetection import operators  # noqa: F401  # isort: skip

import math
import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from baselines.mmdetection.config import model_config
from repro.data.coco import read_annotations
from repro.data.geometry import round_up
from repro.data.split import Split
from repro.metrics.coverage import cover, place_objects
from repro.settings.catalog import Catalog
from repro.settings.recipe import Recipe

EVERY = 10  # MMDetection takes every tenth image


def our_seconds(split: Split, recipe: Recipe) -> float:
    began = time.perf_counter()
    cover(place_objects(split, recipe.input), recipe)
    return time.perf_counter() - began


def their_seconds_per_image(split: Split, recipe: Recipe) -> float:
    init_default_scope("mmdet")
    model = model_config(recipe, 1)
    generator = TASK_UTILS.build(model["rpn_head"]["anchor_generator"])
    assigner = TASK_UTILS.build(model["train_cfg"]["rpn"]["assigner"])
    placed = place_objects(split, recipe.input)
    images = range(0, len(split), EVERY)

    began = time.perf_counter()
    for image in images:
        map_sizes = [
            [math.ceil(round_up(side) / 2**level) for side in placed.sizes[image]]
            for level in recipe.rpn.levels
        ]
        anchors = InstanceData(priors=torch.cat(generator.grid_priors(map_sizes, device="cpu")))
        boxes = torch.from_numpy(placed.boxes[placed.images == image])
        labels = torch.zeros(len(boxes), dtype=torch.long)
        assigner.assign(anchors, InstanceData(bboxes=boxes, labels=labels))
    return (time.perf_counter() - began) / len(images)


def repeated(split: Split, times: int) -> Split:
    columns = ("files", "image_ids", "sizes", "xywh", "labels", "areas", "crowd")
    return replace(
        split,
        **{name: np.concatenate([getattr(split, name)] * times) for name in columns},
        images=np.concatenate([split.images + copy * len(split) for copy in range(times)]),
    )


def main() -> None:
    recipe = Catalog.load("paper", "full").recipe("1c")
    split = read_annotations(Path(sys.argv[1]))

    theirs = their_seconds_per_image(split, recipe)
    seconds = median(our_seconds(split, recipe) for _ in range(3))
    ours = seconds / len(split)
    print(f"MMDetection: {1000 * theirs:.1f} ms an image")
    print(f"Ours: {1000 * ours:.3f} ms an image, {theirs / ours:.0f}x; {seconds:.2f} s in all")

    tenfold = repeated(split, 10)
    seconds = our_seconds(tenfold, recipe)
    tracemalloc.start()  # which slows a run, so memory gets one to itself
    our_seconds(tenfold, recipe)
    _, peak_bytes = tracemalloc.get_traced_memory()
    print(f"Ten times the data: {seconds:.2f} s, {peak_bytes / 1e6:.0f} MB at most")


if __name__ == "__main__":
    main()
