"""COCO data as labelling tools write it."""

import json
import math
import shutil
import unicodedata

import cv2
import numpy as np
import pytest
import torch
from data_files import INPUT, SPLITS, annotation_file, content_of, edit, opened
from helpers import coco_file, recipe_of, write_dataset, write_json, write_split
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from repro.backend.device import Device
from repro.data import coco, inspection
from repro.data.coco import read_annotations, read_results
from repro.data.fingerprint import fingerprint_of_format_1
from repro.data.images import read_image
from repro.data.split import Detections
from repro.errors import InputError
from repro.metrics.summary import summarise


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "data")


def moved(root, target, annotations, images, names=SPLITS):
    """`{}` in the two paths stands for a split's new name."""
    for split, name in zip(SPLITS, names, strict=True):
        shutil.copytree(root / f"{split}2017", target / images.format(name))
        write_json(target / annotations.format(name), content_of(root, split))
    return target


@pytest.mark.parametrize(
    ("annotations", "images", "names"),
    [
        ("annotations/instances_{}2014.json", "{}2014", SPLITS),
        ("annotations/instances_{}2017.json", "images/{}2017", SPLITS),
        ("{}/_annotations.coco.json", "{}", ("train", "valid")),
        ("{}/_annotations.coco.json", "{}", ("train", "test")),
        ("annotations/instances_{}.json", "images/{}", ("Train", "Validation")),
        ("Annotations/{}.JSON", "{}", SPLITS),
        ("{}/labels.json", "{}/data", ("train", "validation")),
        ("{0}/{0}.json", "{}", SPLITS),
        ("{}/annotations/boxes.json", "{}/images", SPLITS),
        ("{}.json", "{}", SPLITS),
    ],
)
def test_layouts(annotations, images, names, root, tmp_path):
    export = moved(root, tmp_path / "export", annotations, images, names)
    assert opened(export).fingerprint == opened(root).fingerprint


def test_data_check_takes_the_splits_that_flags_name(root, command, tmp_path):
    def boxes(flags):
        splits = command("data check --json", flags).json["splits"]
        return {name: counts["boxes"] for name, counts in splits.items()}

    corrected = content_of(root, "train")
    del corrected["annotations"][0]
    write_json(tmp_path / "corrected.json", corrected)
    assert boxes("data --train-annotations corrected.json") == {"train": 2, "val2017": 3}
    assert boxes("--train-annotations corrected.json --train-images data/train2017") == {"train": 2}
    assert command("data check").status == 2


def test_explicit_paths_cover_the_rest(root, command, tmp_path):
    moved(root, tmp_path, "boxes/{}.json", "photos/{}", "ab")
    paths = [
        "--train-annotations boxes/a.json --train-images photos/a",
        "--val-annotations boxes/b.json --val-images photos/b",
    ]
    trained = command("train --profile smoke --row 1c --json", *paths).json
    evaluated = command("evaluate --json --data data", trained["weights"]).json
    assert trained["AR1000"] == evaluated["AR1000"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "images/{}",
        "images\\{}",
        "..\\..\\AppData\\media\\upload\\3\\{}",
        "/data/upload/3/{}",
        "C:\\Users\\a\\{}",
        "http://studio/data/{}",
    ],
)
def test_label_studios_paths(name, tmp_path):
    content = coco_file([(20, 30, [(1, 1, 9, 9)])] * 5)
    (tmp_path / "images").mkdir()
    for image in content["images"]:
        Image.new("RGB", (30, 20), (image["id"], 0, 0)).save(
            tmp_path / "images" / unicodedata.normalize("NFD", f"é {image['id']}.png")
        )
        image["file_name"] = name.format(
            f"%C3%A9%20{image['id']}.png" if "http" in name else f"é {image['id']}.png"
        )
    write_json(tmp_path / "result.json", content)
    dataset = opened(tmp_path, val_share=0.4)
    assert (len(dataset.train), len(dataset.val)) == (3, 2)
    for split in dataset.splits.values():
        assert [str(read_image(file)[0, 0, 0]) for file in split.files] == split.image_ids.tolist()


def test_a_base_name_that_is_not_unique_is_not_guessed(root):
    edit(root, "train", lambda content: content["images"][1].update(file_name="elsewhere/1.png"))
    with pytest.raises(InputError, match=r"elsewhere/1\.png: No such file"):
        opened(root)


def test_one_split_is_never_evaluated_on_unasked(command, root):
    annotation_file(root, "val").unlink()
    write_split(root, [(60, 80, [(5, 5, 30, 20)])] * 5)
    result = command("train --profile smoke --data data")
    assert result.status == 2
    assert "only one split" in result.err
    assert "--val-share 0.2" in result.err
    trained = command("train --profile smoke --row 1c --json --data data --val-share 0.6").json
    assert command("evaluate --data data", trained["weights"]).status == 2
    evaluated = command("evaluate --json --data data --val-share 0.6", trained["weights"]).json
    assert evaluated["AR1000"] == trained["AR1000"]


def test_copies_of_one_photograph_stay_in_one_split(tmp_path):
    content = coco_file([(20, 30, [(1, 1, 9, 9)])] * 12)
    for image in content["images"]:
        image["file_name"] = f"photo{image['id'] % 4}_jpg.rf.{image['id']}.png"
        Image.new("RGB", (30, 20), (image["id"], 0, 0)).save(tmp_path / image["file_name"])
    dataset = opened(write_json(tmp_path / "a.json", content), val_share=0.25)
    assert len(dataset.val) == 3
    assert len({file.partition(".rf.")[0] for file in dataset.val.files}) == 1


def test_validation_images_are_not_trained_on(root, command):
    shutil.copy(root / "train2017/1.png", root / "val2017/1.png")
    assert [file[-5:] for file in opened(root).train.files] == ["2.png"]
    [problem] = command("data check data --json").json["problems"]
    assert problem["what"] == "images also in val2017"
    shutil.copy(root / "train2017/2.png", root / "val2017/2.png")
    assert opened(root).name == "data (scored on its training images)"


@pytest.mark.parametrize("copy", ["1.png", "2.png", "3.png"])
def test_a_duplicate_is_found_beyond_the_cap_on_validation_images(copy, root):
    write_split(root, [(60, 80, [(5, 5, 30, 20)])] * 3, "val2017")
    shutil.copy(root / "train2017/1.png", root / "val2017" / copy)
    dataset = opened(root, INPUT.model_copy(update={"val_images": 1}))
    assert len(dataset.val) == 1
    assert [file[-5:] for file in dataset.train.files] == ["2.png"]


def test_a_class_with_validation_boxes_only_is_named(root, command):
    write_split(root, [(60, 80, [(5, 5, 30, 20, 1)])])
    words = "no training box, whose AP will be 0 (1): dog"
    assert words in "".join(opened(root).notes)
    assert words in " ".join(command("data check data").out.split())


@pytest.mark.parametrize("box", [[], None, [math.inf, math.inf, -math.inf, -math.inf]])
def test_an_empty_shape_is_dropped_and_named(box, root, command):
    clean = opened(root).fingerprint
    shape = {"image_id": 1, "category_id": 1, "bbox": box, "segmentation": []}
    edit(root, "train", lambda content: content["annotations"].append(shape))
    assert opened(root).fingerprint == clean
    assert "(1): annotations[3]" in command("anchors compare --sets fpn --data data").err


@pytest.mark.parametrize("degrees", [90, 270.0, 30, -135])
def test_a_turned_box_becomes_the_box_around_its_corners(degrees, tmp_path):
    content = coco_file([(240, 320, [(100, 110, 120, 20)])])
    content["annotations"][0]["attributes"] = {"occluded": False, "rotation": degrees}
    [box] = read_annotations(write_json(tmp_path / "a.json", content)).xywh
    corners = cv2.boxPoints(((160, 120), (120, 20), degrees))
    np.testing.assert_allclose(box, [*corners.min(axis=0), *np.ptp(corners, axis=0)], atol=1e-3)


@pytest.mark.parametrize("parent", ["animals", "cat"])
def test_a_grouping_category_is_no_class(parent, root):
    clean = opened(root).fingerprint

    def add_parent(content):
        children = [child | {"supercategory": parent} for child in content["categories"]]
        content["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]

    for split in ("train", "val"):
        edit(root, split, add_parent)
    assert opened(root).train.classes.tolist() == ["cat", "dog"]
    assert opened(root).fingerprint == clean
    edit(root, "train", lambda content: content["categories"].append({"id": 9, "name": "unused"}))
    assert opened(root).train.classes.tolist() == ["cat", "dog", "unused"]


def test_optional_fields_may_be_missing_or_null(root):
    clean = opened(root).fingerprint

    def strip(content):
        content["info"] = None
        for annotation in content["annotations"]:
            annotation.update(area=None, iscrowd=None, segmentation=float("nan"))
            del annotation["id"]
        content["images"][0].update(width=None, height=None)
        del content["images"][1]["width"], content["images"][1]["height"]

    for split in ("train", "val"):
        edit(root, split, strip)
    assert opened(root).fingerprint == clean


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda start, end: (start / 300, (end - start) / 300), "fractions of the image"),
        (lambda start, end: (start / 3, (end - start) / 3), "percent of the image"),
        (lambda start, end: (start, end), "seem to be corners"),
        (lambda start, end: ((start + end) / 2, end - start), "start at their centre"),
    ],
)
def test_boxes_in_another_convention_are_refused(convert, message, root):
    start, end = np.sort(np.random.default_rng(0).uniform(0, 300, (2, 40, 2)), axis=0)
    write_split(root, [(300, 300, np.hstack(convert(start, end)).tolist())])
    with pytest.raises(InputError, match=message):
        opened(root)


def test_data_check_lists_every_problem_at_once(root, command, tmp_path):
    counts = {
        "images": 3,
        "images_with_objects": 2,
        "boxes": 3,
        "trainable": 3,
        "crowds": 0,
        "dropped": 0,
    }
    assert command("data check data --json").json == {
        "splits": {"train2017": counts, "val2017": counts},
        "classes": ["cat", "dog"],
        "problems": [],
    }
    edit(root, "val", lambda content: content["annotations"][0].update(bbox=[1, 2]))
    edit(root, "val", lambda content: content["annotations"][1].update(bbox="wide"))
    edit(root, "train", lambda content: content["annotations"][0].update(bbox=[1, 1, 0, 5], id=0))
    edit(
        root, "train", lambda content: content["categories"][0].update(name="$\\frac{<b>=1 猫 [/x]")
    )
    (root / "train2017/2.png").unlink()
    (root / "train2017/3.png").write_text("not an image")
    result = command("data check data --out plots")
    expected = [
        "annotations[0]: ",
        "annotations[1]: ",
        "2.png: No such",
        "3.png: not a readable",
        "[1.0, 1.0, 0.0, 5.0] in image 1",
        "pycocotools",
    ]
    assert (result.status, [words for words in expected if words not in result.out]) == (1, [])
    assert len(list(tmp_path.glob("plots/*.p*"))) == 4


def test_the_cache_gives_the_same_data_and_notices_every_edit(root, monkeypatch):
    clean = opened(root)
    monkeypatch.setattr(coco, "_CACHED_FROM_BYTES", 0)
    monkeypatch.setattr(inspection, "_CACHED_FROM_FILES", 1)
    assert opened(root).fingerprint == clean.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(coco, "read_records", None)
        patch.setattr(inspection, "_inspect", None)
        assert (opened(root).fingerprint, opened(root).notes) == (clean.fingerprint, clean.notes)
    Image.new("RGB", (80, 60)).save(root / "train2017/1.png")
    repainted = opened(root).fingerprint
    edit(root, "val", lambda content: content["annotations"][0].update(bbox=[5, 5, 30, 21]))
    assert len({clean.fingerprint, repainted, opened(root).fingerprint}) == 3


def test_clean_data_keeps_the_fingerprint_that_stored_gate_references_carry(real_data):
    dataset = opened(real_data / "bccd")
    assert fingerprint_of_format_1(dataset.train, dataset.val) == "893d5f49e9"


def test_every_real_export_loads(real_data, command):
    counts = {
        "cvat": (100, 273, 20),
        "label-studio": (11, 11, 8),
        "roboflow": (6, 81, 13),
        "voc-converted": (100, 273, 20),
    }
    for name, expected in counts.items():
        checked = command("data check --no-images --json", real_data / "exports" / name).json
        [split] = checked["splits"].values()
        assert (split["images"], split["boxes"], len(checked["classes"])) == expected


def test_the_roboflow_export_trains_in_both_implementations(real_data, command):
    runs = command(
        "reproduce rpn --profile smoke --rows c --val-share 0.3 --json --data",
        real_data / "exports/roboflow",
    ).json
    assert [(run["impl"], run["AR1000"] > 0) for run in runs] == [("repro", True), ("mmdet", True)]


ids = st.one_of(st.integers(0, 2**70), st.text("aé猫_ ", min_size=1, max_size=6))


@settings(max_examples=40)
@given(
    st.randoms(),
    st.lists(ids, min_size=7, max_size=7, unique=True),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_renumbering_reordering_and_resaving_never_change_a_score(
    tmp_path_factory, random, new_ids, encoding, quoted
):
    rng = np.random.default_rng(random.getrandbits(32))
    folder = tmp_path_factory.mktemp("case")

    def objects():
        return [(*rng.uniform(0, 60, 2), *rng.uniform(10, 120, 2), 1 + k % 2) for k in range(5)]

    truth = coco_file([(200, 200, objects()) for _ in range(5)])
    results = [
        {
            "image_id": annotation["image_id"],
            "category_id": annotation["category_id"],
            "bbox": list(annotation["bbox"] + rng.normal(0, 3, 4)),
            "score": rng.random(),
        }
        for annotation in truth["annotations"] * 2
    ]

    def scores(encoding, indent):
        for name, content in (("truth", truth), ("results", results)):
            text = json.dumps(content, ensure_ascii=False, indent=indent)
            (folder / name).write_text(text, encoding=encoding, newline="\r\n")
        split = read_annotations(folder / "truth")
        detections = read_results(folder / "results", split)
        proposals = read_results(folder / "results", split, proposals=True)
        written_back = detections.as_coco(split.image_ids, split.class_ids)
        assert {(record["image_id"], record["category_id"]) for record in written_back} == {
            (image["id"], category["id"])
            for image in truth["images"]
            for category in truth["categories"]
        }
        precision = summarise(split, detections, proposals=False).scores
        recall = summarise(split, proposals, proposals=True).scores
        return [*precision.values(), *recall.values()]

    clean = scores("utf-8", indent=None)
    for image in truth["images"]:
        image["id"] = new_ids[image["id"] + 1]
    for category in truth["categories"]:
        category["id"] = new_ids[category["id"] - 1]
    spell = str if quoted else lambda value: value
    for record in truth["annotations"] + results:
        record["id"] = 0
        record["image_id"] = spell(new_ids[record["image_id"] + 1])
        record["category_id"] = new_ids[record["category_id"] - 1]
        record["bbox"] = [spell(float(number)) for number in record["bbox"]]
    for records in (*truth.values(), results):
        random.shuffle(records)
    assert scores(encoding, indent=1) == pytest.approx(clean)


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["0.001", "1e-3", "'0.001'"]),
)
def test_a_resaved_recipe_is_the_same_recipe(tmp_path_factory, encoding, newline, rate):
    file = tmp_path_factory.mktemp("recipe") / "mine.yaml"
    file.write_text(
        f"---\n# é\nsettings:  \n    train:\n        rate: {rate}\n\n",
        encoding=encoding,
        newline=newline,
    )
    assert recipe_of("1c", recipe=str(file)) == recipe_of("1c", "train.rate=0.001")


@pytest.mark.parametrize(
    ("setting", "nearest"),
    [("roi.pooling=aling", "align"), ("backbone.depth=51", "50"), ("train.step=1", "train.steps")],
)
def test_a_mistyped_value_names_the_nearest(setting, nearest, command):
    assert f"Did you mean '{nearest}'?" in command("train --set", setting).err


@pytest.mark.parametrize("row", ["1c", "joint"])
def test_an_images_answer_does_not_depend_on_its_neighbours(row, root, command, monkeypatch):
    write_split(
        root, [(60, 80, [(1, 1, 9, 9)]), (80, 50, []), (60, 75, []), (60, 80, [])], "val2017"
    )
    found = []
    for out in ("together", "alone"):
        flags = f"--data data --json --set train.steps=0 --row {row} --out {out}"
        weights = command("train --profile smoke", flags).json["weights"]
        found.append(Detections.load(weights.replace("weights.safetensors", "predictions.npz")))
        monkeypatch.setattr(Device, "pixels_per_pass", 1)
    torch.testing.assert_close(found[0].images, found[1].images)
    torch.testing.assert_close(found[0].scores, found[1].scores, rtol=0, atol=1e-5)


def test_without_images_or_their_sizes_boxes_still_count_as_trainable(command, tmp_path):
    content = coco_file([(60, 80, [(5, 5, 30, 20), (9, 9, 0.5, 4), (-9, -9, 5, 5)])])
    del content["images"][0]["width"]
    file = write_json(tmp_path / "a.json", content)
    [counts] = command("data check --no-images --json", file).json["splits"].values()
    assert (counts["trainable"], counts["dropped"]) == (1, 2)
