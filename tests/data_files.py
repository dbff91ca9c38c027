"""Writes and edits data sets in each format, for the tests of the readers."""

import json
import shutil
from pathlib import Path
from xml.sax.saxutils import escape

from helpers import recipe_of, write_json

from repro.data.dataset import open_dataset
from repro.settings.request import DataSource

INPUT = recipe_of("1c", profile="full").input
SPLITS = ("train", "val")


def opened(root=None, settings=INPUT, **flags):
    return open_dataset(DataSource(data=root, **flags), settings)


def annotation_file(root, split):
    return root / "annotations" / f"instances_{split}2017.json"


def content_of(root, split):
    return json.loads(annotation_file(root, split).read_text())


def edit(root, split, change):
    content = content_of(root, split)
    change(content)
    write_json(annotation_file(root, split), content)


def perfect_results(truth):
    """One for each annotation, with no two scores the same."""
    keys = ("image_id", "category_id", "bbox")
    return [
        {key: annotation[key] for key in keys} | {"score": 1 - rank / 1e5}
        for rank, annotation in enumerate(truth["annotations"])
    ]


def write_text(file, text, **how):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, **{"encoding": "utf-8"} | how)
    return file


def copy_images(root, split, folder):
    """Yields each image's record, its stem, and its objects as (class position, name, box)."""
    content = content_of(root, split)
    classes = {
        category["id"]: (position, category["name"])
        for position, category in enumerate(content["categories"])
    }
    folder.mkdir(parents=True, exist_ok=True)
    for image in content["images"]:
        # The splits may share a folder, so their names have to differ.
        name = Path(image["file_name"])
        stem = f"{split}_{name.stem}" if name.stem.isdecimal() else name.stem
        shutil.copy(root / f"{split}2017" / name, folder / f"{stem}{name.suffix}")
        objects = [
            (*classes[annotation["category_id"]], annotation["bbox"])
            for annotation in content["annotations"]
            if annotation["image_id"] == image["id"]
        ]
        yield image, stem, objects


def voc_text(width, height, objects, shifts=(1, 0), extra=""):
    """`objects` are (name, COCO box). `shifts` are added to the first and the second corner."""
    start, end = shifts
    parts = [f"<filename>stale.jpg</filename><size><width>{width}</width>"]
    parts.append(f"<height>{height}</height></size>")
    for name, (x, y, box_width, box_height) in objects:
        parts.append(f"<object><name>{escape(name)}</name>{extra}<bndbox>")
        parts.append(f"<xmin>{x + start}</xmin><ymin>{y + start}</ymin>")
        parts.append(f"<xmax>{x + box_width + end}</xmax><ymax>{y + box_height + end}</ymax>")
        parts.append("</bndbox></object>")
    return "\n".join(["<annotation>", *parts, "</annotation>"])


def save_as_voc(root, target, sheets="Annotations", images="JPEGImages", shifts=(1, 0)):
    """`{}` in a folder's name stands for the split. Without it, lists tell the splits apart."""
    for split in SPLITS:
        stems = []
        for image, stem, objects in copy_images(root, split, target / images.format(split)):
            named = [(name, box) for _, name, box in objects]
            text = voc_text(image["width"], image["height"], named, shifts)
            write_text(target / sheets.format(split) / f"{stem}.xml", text)
            stems.append(stem)
        if "{}" not in sheets:
            write_text(target / "ImageSets/Main" / f"{split}.txt", "\n".join(stems))
    return target


def save_as_yolo(root, target, labels="labels/{}", images="images/{}", **how):
    """An image with no objects gets no label file."""
    for split in SPLITS:
        for image, stem, objects in copy_images(root, split, target / images.format(split)):
            lines = []
            for label, _, (x, y, width, height) in objects:
                numbers = x + width / 2, y + height / 2, width, height
                frame = [image["width"], image["height"]] * 2
                fractions = (f"{a / b:.6f}" for a, b in zip(numbers, frame, strict=True))
                lines.append(f"{label} {' '.join(fractions)}\n")
            if lines:
                write_text(target / labels.format(split) / f"{stem}.txt", "".join(lines), **how)
    names = [category["name"] for category in content_of(root, "train")["categories"]]
    write_text(target / "classes.txt", "\n".join(names), **how)
    return target
