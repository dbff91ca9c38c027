import json
import shutil
from collections import Counter

import numpy as np
import pytest
from data_files import INPUT, edit, opened
from helpers import coco_file, recipe_of, write_dataset, write_split
from PIL import Image

from repro.data import scenes
from repro.data.coco import read_annotations
from repro.data.geometry import canvas, resized
from repro.data.plan import Plan
from repro.data.proposals import read_proposals, scattered_boxes, write_proposals
from repro.data.split import Detections, Split
from repro.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings(encoding, tmp_path):
    content = coco_file([(50, 50, [(0, 0, 10, 10)])]) | {"info": None}
    content["categories"][0]["name"] = "猫"
    (tmp_path / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    assert read_annotations(tmp_path / "a.json").classes.tolist() == ["猫", "dog"]


def test_real_exports_load(real_data):
    files = sorted((real_data / "exports").rglob("*.json"))
    assert len(files) == 4
    for file in files:
        assert len(read_annotations(file).xywh) == len(json.loads(file.read_bytes())["annotations"])


@pytest.mark.parametrize(
    ("split", "change", "message"),
    [
        ("train", lambda file: file.pop("categories"), "missing required field `categories`"),
        (
            "train",
            lambda file: file["annotations"][1].update(bbox=[1, 2, 3]),
            "annotations[1]: Expected `array` of length 4",
        ),
        (
            "train",
            lambda file: file["annotations"][1].update(bbox=[1, 2, 3, float("nan")]),
            "finite",
        ),
        (
            "train",
            lambda file: file["annotations"][1].update(image_id=77),
            "does not list (1): 77 (first in record 1)",
        ),
        ("train", lambda file: file["images"][1].update(id=1), "more than one image (1): 1"),
        (
            "train",
            lambda file: [box.update(iscrowd=1) for box in file["annotations"]],
            "no training box",
        ),
        (
            "val",
            lambda file: file["images"][0].update(file_name="gone.png"),
            "gone.png: No such file",
        ),
        (
            "val",
            lambda file: file["images"][0].update(width=160),
            "is 80x60, but annotated as 160x60",
        ),
        ("val", lambda file: file["categories"][0].update(name="cow"), "not trained on (1): cow"),
    ],
)
def test_bad_data_is_refused_before_any_work(split, change, message, command, launched, tmp_path):
    edit(write_dataset(tmp_path / "data"), split, change)
    result = command("reproduce rpn --profile smoke --data data")
    assert (result.status, launched) == (2, [])
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "message"), [('{"images": [', "line 1"), ("[" * 10**5, "nested"), ("", "JSON")]
)
def test_broken_json_is_named(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path / "a.json")


def test_splits_are_matched_by_class_name_and_keep_their_own_ids(tmp_path):
    def exchange_ids(content):
        for category in content["categories"]:
            category["id"] = 3 - category["id"]
            category["name"] = f"{category['name'].title()} "
        for annotation in content["annotations"]:
            annotation["category_id"] = 3 - annotation["category_id"]

    edit(write_dataset(tmp_path), "val", exchange_ids)
    dataset = opened(tmp_path)
    assert dataset.val.labels.tolist() == dataset.train.labels.tolist() == [0, 1, 1]
    assert dataset.val.class_ids.tolist() == ["2", "1"]


def test_empty_boxes_are_kept_for_scoring_but_not_trained_on(tmp_path):
    split = write_split(
        tmp_path, [(50, 50, [(1, 1, 9, 0), (9, 1, -5, 9), (60, 1, 9, 9), (45, 1, 9, 9)])]
    )
    assert (len(split.xywh), split.objects(0)[0].tolist()) == (4, [[45, 1, 54, 10]])


def test_the_fingerprint_follows_content_and_not_location(tmp_path):
    def fingerprint(name):
        return opened(tmp_path / name).fingerprint

    for name in "bcd":
        shutil.copytree(write_dataset(tmp_path / "a"), tmp_path / name)
    edit(
        tmp_path / "c", "val", lambda content: content["annotations"][0].update(bbox=[5, 5, 30, 21])
    )
    Image.new("RGB", (80, 60)).save(tmp_path / "d/train2017/1.png")
    assert fingerprint("a") == fingerprint("b")
    assert len({fingerprint(name) for name in "acd"}) == 3


def test_generated_scenes_repeat_and_spread_like_coco(tmp_path, monkeypatch):
    first = opened()
    monkeypatch.setenv("FPN_REPRO_CACHE", str(tmp_path))
    assert scenes.generated_scenes().is_relative_to(tmp_path)
    assert opened().fingerprint == first.fingerprint
    shares = np.bincount(np.digitize(first.train.areas, [32**2, 96**2])) / len(first.train.areas)
    np.testing.assert_allclose(shares, [0.41, 0.34, 0.24], atol=0.12)


@pytest.mark.parametrize(
    ("size", "inside", "padded"),
    [
        ((480, 640), (800, 1067), (800, 1088)),
        ((640, 427), (1199, 800), (1216, 800)),
        ((100, 900), (148, 1333), (800, 1344)),
    ],
)
def test_resizing_and_canvas(size, inside, padded):
    assert (resized(size, INPUT), canvas([inside], INPUT)) == (inside, padded)


def test_the_plan_shows_every_image_equally_often_and_needs_no_history(tmp_path):
    split = write_split(tmp_path, [(40, 60, [])] * 7 + [(60, 40, [])] * 3)
    recipe = recipe_of("1c", "train.batch=4")
    plan = Plan(split, recipe, seed=0)
    steps = [[view for group in plan.groups(step) for view in group] for step in range(100)]
    views = [view for step in steps for view in step]

    assert Counter(view.image for view in views) == dict.fromkeys(range(10), 40)
    assert all(len({view.canvas for view in step}) == 1 for step in steps)
    assert 160 < sum(view.flip for view in views) < 240
    assert Plan(split, recipe, seed=0).groups(57) == [steps[57][:2], steps[57][2:]]
    assert Plan(split, recipe, seed=1).groups(57) != plan.groups(57)


def test_stored_proposals_take_eight_bytes_each_and_keep_a_hundredth_of_a_pixel(tmp_path):
    split = write_split(tmp_path, [(480, 640, [(100, 100, 90, 90)]), (333, 500, []), (50, 50, [])])
    boxes = [
        np.add(scattered_boxes(split, 0, 2000) / 2, [0, 0, 1, 1]),
        np.array([[0, 0, 500, 333]]),
        np.zeros((0, 4)),
    ]
    write_proposals(tmp_path / "p.npy", split, boxes, 2000)

    assert (tmp_path / "p.npy").stat().st_size <= 3 * 2000 * 8 + 128
    for image, written in enumerate(boxes):
        np.testing.assert_allclose(
            read_proposals(tmp_path / "p.npy", split, image, 1000), written[:1000], atol=0.01
        )


def test_a_split_holds_no_python_object_for_a_forked_worker_to_copy(tmp_path):
    split = opened(write_dataset(tmp_path)).train
    assert [name for name, value in vars(split).items() if value.dtype.hasobject] == []


def test_a_split_stored_without_the_newer_fields_loads(tmp_path):
    split = write_split(tmp_path, [(50, 50, [(1, 1, 9, 9)])])
    newer = ("lvis_rules", "absent", "incomplete")
    older = {name: array for name, array in split.arrays().items() if name not in newer}
    np.savez(tmp_path / "old.npz", **older)
    assert Split.load(tmp_path / "old.npz").stored_in(tmp_path, "a") == split.stored_in(
        tmp_path, "a"
    )


@pytest.mark.parametrize("best_first", [False, True])
def test_detections_sort_by_image_then_score_and_ties_keep_their_order(best_first):
    rng = np.random.default_rng(0)
    images, scores = rng.integers(5, size=200), rng.integers(10, size=200) / 10
    if best_first:
        scores = np.sort(scores)[::-1]
    found = Detections.in_order(images, np.zeros((200, 4)), scores, labels=np.arange(200))
    assert found.labels.tolist() == sorted(range(200), key=lambda k: (images[k], -scores[k]))
