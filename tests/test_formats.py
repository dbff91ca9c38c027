"""Pascal VOC and YOLO folders give what the same data gives as COCO files."""

import re
import shutil

import numpy as np
import pytest
from data_files import (
    content_of,
    opened,
    save_as_voc,
    save_as_yolo,
    voc_text,
    write_text,
)
from helpers import write_dataset, write_json, write_split
from PIL import Image

from repro.data.coco import read_annotations
from repro.errors import InputError


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "coco")


def boxes(dataset):
    """For each split, each image's size and its objects by class name."""

    def objects(split, image):
        rows = split.images == image
        names = split.classes[split.labels[rows]].tolist()
        columns = names, split.xywh[rows].tolist(), split.areas[rows].tolist()
        return split.size_of(image), list(zip(*columns, strict=True))

    return [
        [objects(split, image) for image in np.argsort(split.files)]
        for split in dataset.splits.values()
    ]


@pytest.mark.parametrize("save", [save_as_voc, save_as_yolo])
def test_bccd_gives_the_same_boxes_and_scores(save, real_data, command, tmp_path):
    coco = real_data / "bccd"
    converted = save(coco, tmp_path / "converted")
    assert boxes(opened(converted)) == boxes(opened(coco))

    truth, rng = content_of(coco, "val"), np.random.default_rng(0)
    files = {image["id"]: image["file_name"] for image in truth["images"]}
    names = {category["id"]: category["name"] for category in truth["categories"]}
    results = [
        {
            "image_id": annotation["image_id"],
            "file_name": files[annotation["image_id"]],
            "category_id": annotation["category_id"],
            "category": names[annotation["category_id"]],
            "bbox": list(annotation["bbox"] + rng.normal(0, 5, 4)),
            "score": rng.random(),
        }
        for annotation in truth["annotations"] * 2
    ]
    file = write_json(tmp_path / "results.json", results)
    expected = command("score --json", coco / "annotations/instances_val2017.json", file).json
    assert 20 < expected["AP"] < 80
    assert command("score --json", converted, file).json == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("save", "annotations", "images"),
    [
        (save_as_voc, "Annotations", "JPEGImages"),
        (save_as_voc, "{}", "{}"),
        (save_as_voc, "{}/annotations", "{}/images"),
        (save_as_voc, "annotations/{}", "images/{}"),
        (save_as_yolo, "labels/{}", "images/{}"),
        (save_as_yolo, "{}/Labels", "{}/Images"),
        (save_as_yolo, "{}", "{}"),
    ],
)
def test_layouts(save, annotations, images, root, tmp_path):
    converted = save(root, tmp_path / "converted", annotations, images)
    write_json(converted / "notes.json", {"made by": "a labelling tool"})
    assert boxes(opened(converted)) == boxes(opened(root))


@pytest.mark.parametrize(
    "description",
    [
        "train: images/train\nval: images/val\ntest:\nnames: [cat, dog]",
        "path: ../datasets/pets\ntrain: images/train\nval: images/val\nnames: {0: cat, 1: dog}",
        "train: ../images/train\nval: ../images/val\ntest: ../images/test\nnames: [cat, dog]",
        "train: C:\\pets\\images\\train\nval: /content/pets/images/val\nnames: [cat, dog]",
        "train: train.txt\nval: [images/val]\nnames: [cat, dog]",
    ],
)
def test_a_data_yaml_names_the_splits_and_classes(description, root, tmp_path):
    yolo = save_as_yolo(root, tmp_path / "yolo")
    (yolo / "classes.txt").unlink()
    write_text(yolo / "train.txt", "\n".join(f"./images/train/train_{k}.png" for k in (1, 2, 3)))
    file = write_text(yolo / "pets.yaml", description)
    assert boxes(opened(yolo)) == boxes(opened(file)) == boxes(opened(root))


def test_coco_files_come_before_other_labels_in_their_folder(root, tmp_path):
    both = save_as_yolo(root, tmp_path / "both")
    for split in ("train", "val"):
        shutil.copytree(root / f"{split}2017", both / split)
        write_json(both / f"{split}.json", content_of(root, split))
    assert opened(both).fingerprint == opened(root).fingerprint


def test_flags_name_folders_and_lists(root, tmp_path):
    voc, yolo = save_as_voc(root, tmp_path / "voc"), save_as_yolo(root, tmp_path / "yolo")
    train = voc / "ImageSets/Main/train.txt"
    mixed = opened(train_annotations=train, val_annotations=yolo / "labels/val")
    assert boxes(mixed) == boxes(opened(root))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yolo_labels_saved_on_windows(encoding, root, tmp_path):
    yolo = save_as_yolo(root, tmp_path / "yolo", encoding=encoding, newline="\r\n")
    file = yolo / "labels/val/val_1.txt"
    text = file.read_text(encoding=encoding).replace(".", ",").replace(" ", "\t")
    file.unlink()
    write_text(file.with_name("VAL_1.TXT"), f"\n{text}\n\n", encoding=encoding)
    assert boxes(opened(yolo)) == boxes(opened(root))


@pytest.fixture
def read_label(tmp_path):
    def read(line):
        write_text(tmp_path / "yolo/labels/a.txt", line)
        write_text(tmp_path / "yolo/classes.txt", "cat\ndog")
        (tmp_path / "yolo/images").mkdir()
        Image.new("RGB", (200, 100)).save(tmp_path / "yolo/images/a.jfif", "JPEG")
        return read_annotations(tmp_path / "yolo")

    return read


@pytest.mark.parametrize(
    "line",
    ["1 0.5 0.5 0.2 0.4", "1.0, .5, .5, 2e-1, 4E-1", "1,0.5,0.5,0.2,0.4", "1 .4 .3 .6 .3 .5 .7"],
)
def test_a_yolo_line_is_a_box_or_a_polygon(line, read_label):
    split = read_label(line)
    assert split.xywh.tolist() == [[80, 30, 40, 40]]
    assert split.classes[split.labels].tolist() == ["dog"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 100 50 40 40", "100 is not a fraction"),
        ("1 0.5 0.5 0.2 0.4 0.9", "5 numbers follow"),
        ("2 0.5 0.5 0.2 0.4", "class 2 is not among"),
        ("1 0.5 nan 0.2 0.4", "nan is not a finite"),
    ],
)
def test_a_bad_yolo_line_is_named(line, message, read_label):
    with pytest.raises(InputError, match=rf"a\.txt, line 1: {message}"):
        read_label(line)


@pytest.mark.parametrize("shifts", [(1, 0), (0, 0), (1, 1)])
def test_boxes_at_the_border_show_how_a_voc_tool_counts_pixels(shifts, root, tmp_path):
    write_split(root, [(60, 80, [(0, 0, 30, 20, 1), (40, 20, 40, 40, 2)])])
    assert boxes(opened(save_as_voc(root, tmp_path / "voc", shifts=shifts))) == boxes(opened(root))


def test_a_difficult_object_is_no_miss_and_a_part_is_no_object(command, tmp_path):
    part = "<part><name>head</name><bndbox><xmin>2</xmin></bndbox></part>"
    for stem, extra in (("000001", part), ("000002", "<difficult>1</difficult>")):
        text = voc_text(99, 99, [("cat", (9, 9, 40, 40))], extra=extra)
        write_text(tmp_path / f"voc/{stem}.xml", text)
    found = [{"image_id": 1, "category_id": 1, "bbox": [9, 9, 40, 40], "score": 1}]
    result = command("score --json voc", write_json(tmp_path / "results.json", found))
    assert result.json["AP"] == pytest.approx(100)
    assert "`difficult`" in result.err


def test_every_bad_voc_file_is_named(root, tmp_path):
    voc = save_as_voc(root, tmp_path / "voc")
    write_text(voc / "Annotations/train_1.xml", "<annotation><object>")
    write_text(voc / "Annotations/train_2.xml", voc_text(9, 9, [("", (1, 1, 2, 2))]))
    with pytest.raises(InputError) as refusal:
        opened(voc)
    assert re.search(r"1\.xml: no element .*2\.xml: an object has no name", str(refusal.value))


def test_a_yolo_label_with_no_image_is_named(root, tmp_path):
    yolo = save_as_yolo(root, tmp_path / "yolo")
    shutil.copy(yolo / "labels/val/val_1.txt", yolo / "labels/val/lost.txt")
    assert any("no image (1)" in note and "lost.txt" in note for note in opened(yolo).notes)
