"""Times anchor matching for row c at 800 px: `python benchmarks/matching.py ANNOTATION_FILE`."""

import sys
import time
from pathlib import Path

from repro.catalog import Catalog
from repro.data.coco import read_annotations
from repro.data.geometry import place_boxes, resized, round_up
from repro.model.anchors import AnchorGrid
from repro.model.matching import match_anchors

recipe, split = Catalog.load("paper", "full").recipe("1c"), read_annotations(Path(sys.argv[1]))
began = time.perf_counter()
for image, original in enumerate(split.sizes.tolist()):
    size = resized(original, recipe.input)
    grid = AnchorGrid(recipe, (round_up(size[0]), round_up(size[1])))
    match_anchors(grid, place_boxes(split.objects(image)[0], original, size, flip=False), recipe.rpn)
print(f"{1000 * (time.perf_counter() - began) / len(split):.3f} ms an image, over {len(split)} images")
