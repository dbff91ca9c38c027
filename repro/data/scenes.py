"""Generated scenes: six shapes among clutter, whose sizes and aspects spread as COCO's do."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from repro.data.geometry import Size
from repro.data.split import Array
from repro.files import cache_folder, digest, file_digest, lock_on, write_text

IMAGE_COUNTS = {"train2017": 256, "val2017": 64}
# Half of COCO's width and height, with objects as large in pixels as COCO's, so that a small
# network input still resolves them.
IMAGE_SIZES = [(240, 320), (240, 320), (214, 320), (320, 240)]
_LARGEST_OBJECT = 180  # the root of its area, in those
_SHORT_SIDE_OF_LARGE_SCENES = 480  # a larger input gets scenes of COCO's own width and height


def _polygon(corners: int, dent: float = 1.0) -> Array:
    """A regular polygon stretched over the unit square. `dent` pulls in every second corner."""
    angles = np.arange(corners) * 2 * np.pi / corners
    radii = np.resize([1.0, dent], corners)
    points = np.stack([np.sin(angles), -np.cos(angles)], axis=1) * radii[:, None]
    return (points - points.min(axis=0)) / np.ptp(points, axis=0)


OUTLINES = {
    "disc": _polygon(32),
    "box": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    "triangle": _polygon(3),
    "diamond": _polygon(4),
    "star": _polygon(10, dent=0.5),
    "bowtie": np.array([(0, 0), (1, 1), (1, 0), (0, 1)]),
}


def scenes_for(short_side: int) -> Path:
    """Those whose objects are about as large as COCO's once they are resized to `short_side`."""
    return generated_scenes(scale=2 if short_side >= _SHORT_SIDE_OF_LARGE_SCENES else 1)


def generated_scenes(
    size: Size | None = None, objects: int | None = None, times: int = 1, scale: int = 1
) -> Path:
    """The folder of scenes in the user's cache, drawn on first use. With `size`, there are a few of
    that size only, and with `objects`, that many in each. `times` multiplies their number, and
    `scale` their sides."""
    version = digest([file_digest(Path(__file__)), size, objects, times, scale])
    root = cache_folder() / f"scenes-{version}"
    root.mkdir(parents=True, exist_ok=True)
    with lock_on(root / "lock"):
        for seed, (split, count) in enumerate(IMAGE_COUNTS.items()):
            annotation_file = root / "annotations" / f"instances_{split}.json"
            if annotation_file.exists():
                continue
            if size:
                sizes = [size] * (count // 8)
            else:
                sizes = [(scale * height, scale * width) for height, width in IMAGE_SIZES]
                sizes *= times * count // len(IMAGE_SIZES)
            annotations = _draw_split(root / split, sizes, seed, objects, scale * _LARGEST_OBJECT)
            write_text(annotation_file, json.dumps(annotations))
    return root


def _draw_split(
    folder: Path, sizes: list[Size], seed: int, count: int | None, largest: int
) -> dict[str, Any]:
    folder.mkdir(exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for index, size in enumerate(sizes, start=1):
        pixels, objects = _draw_scene(*size, count, largest, np.random.default_rng([seed, index]))
        name = f"{index:04}.jpg"
        (folder / name).write_bytes(cv2.imencode(".jpg", pixels)[1].tobytes())
        images.append(
            {"id": index, "file_name": name, "height": pixels.shape[0], "width": pixels.shape[1]}
        )
        for shape in objects:
            id_ = len(annotations) + 1
            annotations.append({"id": id_, "image_id": index, "iscrowd": 0, **shape})
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(OUTLINES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def _draw_scene(
    height: int, width: int, count: int | None, largest: int, rng: np.random.Generator
) -> tuple[Array, list[dict[str, Any]]]:
    frame = np.array([width, height])
    blotches = rng.integers(70, 170, (6, 8, 3), dtype=np.uint8)
    pixels = cv2.resize(blotches, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(12):  # clutter: strokes that are no object
        stroke = rng.uniform(0, frame) + rng.normal(0, 40, (3, 2)).cumsum(axis=0)
        colour = rng.integers(30, 220, 3).tolist()
        thickness = int(rng.integers(1, 4))
        cv2.polylines(pixels, [stroke.astype(np.int32)], False, colour, thickness, cv2.LINE_AA)

    objects = []
    taken = np.zeros((height, width), dtype=bool)
    sides = np.clip(rng.lognormal(np.log(58), 0.8, count or 1 + rng.poisson(6)), 12, largest)
    for side in np.sort(sides)[::-1]:  # large ones first, so that none hides a smaller one
        stretch = np.exp(rng.normal(0, 0.28))
        extent = np.minimum(np.round([side / stretch, side * stretch]), frame - 2).astype(np.int64)
        # Objects overlap, but seldom so much that one is lost.
        spots = rng.integers(0, frame - extent, (8, 2))
        hidden = [taken[y : y + extent[1], x : x + extent[0]].sum() for x, y in spots]
        corner = spots[np.argmin(hidden)]
        taken[corner[1] : corner[1] + extent[1], corner[0] : corner[0] + extent[0]] = True
        label = int(rng.integers(len(OUTLINES)))
        outline = np.round(corner + list(OUTLINES.values())[label] * (extent - 1)).astype(np.int32)
        colour = rng.permutation([255, 0, int(rng.integers(256))]).tolist()
        cv2.fillPoly(pixels, [outline], colour, cv2.LINE_AA)
        cv2.polylines(pixels, [outline], True, (20, 20, 20), 1, cv2.LINE_AA)
        # Half the box, about what a COCO mask covers, decides the size bucket.
        box = {"bbox": [*corner.tolist(), *extent.tolist()], "area": float(extent.prod() / 2)}
        objects.append({"category_id": label + 1, **box})
    return pixels, objects
