"""One set's coverage beside MMDetection's generator and assigner: `python benchmarks/anchors.py ANNOTATION_FILE`."""

from baselines.mmdetection import operators  # noqa: F401  # isort: skip

import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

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

EVERY = 10  # MMDetection takes every tenth image
recipe, split = Catalog.load("paper", "full").recipe("1c"), read_annotations(Path(sys.argv[1]))


def ours(split: Split) -> float:
    began = time.perf_counter()
    cover(place_objects(split, recipe.input), recipe)
    return time.perf_counter() - began


init_default_scope("mmdet")
model, placed = model_config(recipe, 1), place_objects(split, recipe.input)
generator = TASK_UTILS.build(model["rpn_head"]["anchor_generator"])
assigner = TASK_UTILS.build(model["train_cfg"]["rpn"]["assigner"])
began, images = time.perf_counter(), range(0, len(split), EVERY)
for image in images:
    maps = [
        [-(-round_up(side) // 2**level) for side in placed.sizes[image]]
        for level in recipe.rpn.levels
    ]
    boxes = torch.from_numpy(placed.boxes[placed.images == image])
    anchors = InstanceData(priors=torch.cat(generator.grid_priors(maps, device="cpu")))
    assigner.assign(
        anchors, InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.long))
    )
theirs, seconds = (
    (time.perf_counter() - began) / len(images),
    np.median([ours(split) for _ in range(3)]),
)
print(f"MMDetection: {1000 * theirs:.1f} ms an image")
print(
    f"Ours: {1000 * seconds / len(split):.3f} ms an image, {theirs * len(split) / seconds:.0f}x; {seconds:.2f} s in all"
)

repeated = ("files", "image_ids", "sizes", "xywh", "labels", "areas", "crowd")
tenfold = replace(
    split,
    **{name: np.concatenate([getattr(split, name)] * 10) for name in repeated},
    images=np.concatenate([split.images + copy * len(split) for copy in range(10)]),
)
print(f"Ten times the data: {ours(tenfold):.2f} s", end="")
tracemalloc.start()
ours(tenfold)
print(f", {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at most")
