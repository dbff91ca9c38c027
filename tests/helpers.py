import json

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from repro.backend.step_log import StepLog
from repro.code_digest import Code
from repro.data.coco import read_annotations
from repro.runs import perform
from repro.settings.catalog import Catalog

TABLE_1 = ["1a", "1b", "1c", "1d", "1e", "1f"]


def recipe_of(row, *overrides, profile="smoke", recipe="paper"):
    return Catalog.load(recipe, profile, overrides).recipe(row)


def coco_file(images):
    """An annotation file's content from [(height, width, [(x, y, w, h, optional class id)])]."""
    objects = [(id_, box) for id_, (*_, boxes) in enumerate(images, start=1) for box in boxes]
    return {
        "images": [
            {"id": id_, "file_name": f"{id_}.png", "height": height, "width": width}
            for id_, (height, width, _) in enumerate(images, start=1)
        ],
        "annotations": [
            {"id": id_, "image_id": image, "category_id": [*box, 1][4], "bbox": list(box[:4])}
            | {"area": box[2] * box[3], "iscrowd": 0}
            for id_, (image, box) in enumerate(objects, start=1)
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_split(root, images, name="train2017"):
    """Writes noise images with their annotation file, and returns the split as read back."""
    content, rng = coco_file(images), np.random.default_rng(len(name))
    (root / name).mkdir(parents=True, exist_ok=True)
    for image in content["images"]:
        pixels = rng.integers(0, 256, (image["height"], image["width"], 3), dtype=np.uint8)
        (root / name / image["file_name"]).write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
    return read_annotations(
        write_json(root / "annotations" / f"instances_{name}.json", content), root / name
    )


def write_dataset(root):
    images = [
        (60, 80, [(5, 5, 30, 20, 1), (40, 20, 25, 35, 2)]),
        (80, 50, [(10, 30, 30, 40, 2)]),
        (64, 64, []),
    ]
    for name in ("train2017", "val2017"):
        write_split(root, images, name)
    return root


def share_alike(first, second):
    """The share of two result files' records that both have, to 0.01 px and 0.0001 of score."""
    rows = [
        [
            [result["image_id"], result["category_id"], *result["bbox"], 100 * result["score"]]
            for result in json.loads(file.read_text())
        ]
        for file in (first, second)
    ]
    assert min(map(len, rows)) > 50
    distance = cdist(*rows, "chebyshev")
    return min((distance.min(axis=axis) < 0.01).mean() for axis in (0, 1))


def stop_after(step, monkeypatch):
    """Has every run stop, as on Ctrl-C, once that step is done."""
    step_done = StepLog.step_done

    def interrupted(step_log, current, *rest):
        if current == step:
            step_log.request_stop()
        step_done(step_log, current, *rest)

    monkeypatch.setattr(StepLog, "step_done", interrupted)


def pretend_the_code_was_edited(monkeypatch):
    """For tests of what follows from that. test_code_digest.py has those of the digest itself."""
    monkeypatch.setattr(Code, "digest", lambda _: "edited")
    monkeypatch.setattr(perform, "_load", perform._load.__wrapped__)
