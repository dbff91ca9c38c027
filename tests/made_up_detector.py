"""Annotations, and the results of a noisy detector on them, as COCO files hold them."""

import numpy as np
from helpers import coco_file


def scenes(images=60, classes=2, crowds=True):
    """Four objects in each image. Later classes are rarer, as in COCO, but each has an object."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, classes + 1)
    drawn = rng.choice(classes, 4 * images - classes, p=shares / shares.sum())
    labels = rng.permutation([*range(classes), *drawn]).reshape(images, 4) + 1
    boxes = np.dstack([rng.uniform(0, 150, (images, 4, 2)), rng.uniform(20, 50, (images, 4, 2))])
    objects = [
        [(*box, label) for box, label in zip(image_boxes, image_labels, strict=True)]
        for image_boxes, image_labels in zip(boxes.tolist(), labels.tolist(), strict=True)
    ]
    truth = coco_file([(200, 200, image_objects) for image_objects in objects])
    truth["categories"] = [{"id": id_, "name": f"class {id_}"} for id_ in range(1, classes + 1)]
    for annotation in truth["annotations"]:
        annotation["iscrowd"] = int(crowds and annotation["bbox"][2] > 46)
    return truth


def detect(truth, seed=0, missed=0.0):
    """A box near each object, and a second near half of them."""
    rng = np.random.default_rng(seed)
    results = []
    for annotation in [*truth["annotations"], *truth["annotations"][::2]]:
        result = {
            "image_id": annotation["image_id"],
            "category_id": annotation["category_id"],
            "bbox": (annotation["bbox"] + rng.normal(0, 2, 4)).tolist(),
            "score": rng.random(),
        }
        if rng.random() >= missed:
            results.append(result)
    return results


def without_class(results, class_id):
    return [result for result in results if result["category_id"] != class_id]


def with_class_shifted(results, class_id):
    """By a third of each box's width."""

    def shifted(result):
        x, y, width, height = result["bbox"]
        return result | {"bbox": [x + width / 3, y, width, height]}

    return [shifted(result) if result["category_id"] == class_id else result for result in results]
