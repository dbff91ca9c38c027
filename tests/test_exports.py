"""Data as labelling tools and cameras write it."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from helpers import coco_file, recipe_of, write_dataset, write_json, write_split
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from repro.data import coco, inspection
from repro.data.coco import read_annotations, read_results
from repro.data.dataset import open_dataset
from repro.data.images import read_image
from repro.errors import InputError
from repro.harness.parity import check_parity
from repro.metrics.summary import summarise
from repro.settings.request import DataSource, Request

INPUT = recipe_of("1c", profile="full").input
ANNOTATIONS = "annotations/instances_{}2017.json"


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "data")


def opened(root=None, **flags):
    return open_dataset(DataSource(data=root, **flags), INPUT)


def edit(root, split, change):
    content = json.loads((root / ANNOTATIONS.format(split)).read_text())
    change(content)
    write_json(root / ANNOTATIONS.format(split), content)


def moved(root, target, annotations, images):
    for split, annotation_file, folder in zip(("train", "val"), annotations, images, strict=True):
        shutil.copytree(root / f"{split}2017", target / folder)
        write_json(
            target / annotation_file, json.loads((root / ANNOTATIONS.format(split)).read_text())
        )
    return target


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        (
            ["annotations/instances_train2014.json", "annotations/instances_val2014.json"],
            ["train2014", "val2014"],
        ),
        (
            ["annotations/instances_train2017.json", "annotations/instances_val2017.json"],
            ["images/train2017", "images/val2017"],
        ),
        (["train/_annotations.coco.json", "valid/_annotations.coco.json"], ["train", "valid"]),
        (["train/_annotations.coco.json", "test/_annotations.coco.json"], ["train", "test"]),
        (
            ["annotations/instances_Train.json", "annotations/instances_Validation.json"],
            ["images/Train", "images/Validation"],
        ),
    ],
)
def test_layouts(annotations, images, root, tmp_path):
    assert (
        opened(moved(root, tmp_path / "export", annotations, images)).fingerprint
        == opened(root).fingerprint
    )


def test_explicit_paths_cover_the_rest(root, command, tmp_path):
    moved(root, tmp_path, ["a/one.json", "b/two.json"], ["c", "d"])
    paths = "--train-annotations a/one.json --train-images c --val-annotations b/two.json --val-images d"
    trained = command("train --profile smoke --row 1c --json", paths).json
    assert (
        trained["AR1000"]
        == command("evaluate --json --data data", trained["weights"]).json["AR1000"]
        > 0
    )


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
    (root / ANNOTATIONS.format("val")).unlink()
    write_split(root, [(60, 80, [(5, 5, 30, 20)])] * 5)
    result = command("train --profile smoke --data data")
    assert (result.status, "only one split" in result.err, "--val-share 0.2" in result.err) == (
        2,
        True,
        True,
    )
    trained = command("train --profile smoke --row 1c --json --data data --val-share 0.6").json
    assert command("evaluate --data data", trained["weights"]).status == 2
    assert (
        command("evaluate --json --data data --val-share 0.6", trained["weights"]).json["AR1000"]
        == trained["AR1000"]
    )


def test_copies_of_one_photograph_stay_on_one_side(tmp_path):
    content = coco_file([(20, 30, [(1, 1, 9, 9)])] * 12)
    for image in content["images"]:
        image["file_name"] = f"photo{image['id'] % 4}_jpg.rf.{image['id']}.png"
        Image.new("RGB", (30, 20), (image["id"], 0, 0)).save(tmp_path / image["file_name"])
    dataset = opened(write_json(tmp_path / "a.json", content), val_share=0.25)
    assert (
        len({file.partition(".rf.")[0] for file in dataset.val.files}) == len(dataset.val) / 3 == 1
    )


def test_validation_images_are_not_trained_on(root, command):
    shutil.copy(root / "train2017/1.png", root / "val2017/1.png")
    assert [file[-5:] for file in opened(root).train.files] == ["2.png"]
    assert [one["what"] for one in command("data check data --json").json["problems"]] == [
        "images also in val2017"
    ]
    shutil.copy(root / "train2017/2.png", root / "val2017/2.png")
    assert opened(root).name == "data (scored on its training images)"


@pytest.mark.parametrize("parent", ["animals", "cat"])
def test_a_grouping_category_is_no_class(parent, root):
    clean = opened(root).fingerprint

    def add_parent(content):
        children = [one | {"supercategory": parent} for one in content["categories"]]
        content["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]

    for split in ("train", "val"):
        edit(root, split, add_parent)
    assert (opened(root).train.classes.tolist(), opened(root).fingerprint) == (
        ["cat", "dog"],
        clean,
    )
    edit(root, "train", lambda content: content["categories"].append({"id": 9, "name": "unused"}))
    assert opened(root).train.classes.tolist() == ["cat", "dog", "unused"]


def test_optional_fields_may_be_missing_or_null(root):
    clean = opened(root).fingerprint

    def strip(content):
        content["info"] = None
        for one in content["annotations"]:
            one.update(area=None, iscrowd=None, segmentation=float("nan"))
            del one["id"]
        content["images"][0].update(width=None, height=None)
        del content["images"][1]["width"], content["images"][1]["height"]

    for split in ("train", "val"):
        edit(root, split, strip)
    assert opened(root).fingerprint == clean


@pytest.mark.parametrize(
    ("scale", "message"), [(1 / 100, "fractions of the image"), (1, "seem to be corners")]
)
def test_boxes_in_another_convention_are_refused(scale, message, root):
    corners = np.sort(np.random.default_rng(0).uniform(0, 100, (20, 2, 2)), axis=1).reshape(-1, 4)
    write_split(root, [(100, 100, (scale * corners).tolist())])
    with pytest.raises(InputError, match=message):
        opened(root)


def marked(size=(40, 20)):
    """Red in the top left corner."""
    picture = Image.new("RGB", size, "blue")
    picture.paste("red", (0, 0, size[0] // 2, size[1] // 2))
    return picture


def save_turned(path, orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    marked().save(path, kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "size", "red_corner", "note"),
    [
        (6, (40, 20), (0, -1), ""),
        (6, (20, 40), (0, 0), "left unturned"),
        (3, (20, 40), (-1, -1), "cannot confirm"),
    ],
)
def test_the_annotated_size_decides_about_exif_rotation(
    kind, orientation, size, red_corner, note, root
):
    write_split(root, [(*size, [(1, 1, 9, 9)])])
    save_turned(root / "train2017/1.png", orientation, kind)
    dataset = opened(root)
    pixels = read_image(dataset.train.files[0], size)
    assert (pixels.shape[:2], pixels[red_corner][0] > 200) == (size, True)
    assert [note in one for one in dataset.notes] == [True] * bool(note)


def test_sixteen_bits_are_scaled_and_twelve_are_warned_of(root, command):
    ramp = np.linspace(0, 65535, 60 * 80).reshape(60, 80).astype(np.uint16)
    Image.fromarray(ramp).save(root / "train2017/1.png")
    Image.fromarray(ramp >> 4).save(root / "val2017/1.png")
    np.testing.assert_allclose(
        read_image(str(root / "train2017/1.png"))[..., 1], ramp / 257, atol=1
    )
    assert command("data check data").out.count("12 bits at most") == 1


def test_both_sides_see_the_same_pixels_of_odd_files(root, launched):
    write_split(root, [(20, 40, [(1, 1, 19, 9)])] * 8)
    files = sorted((root / "train2017").iterdir())
    for file, (mode, kind) in zip(
        files, [("L", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "JPEG")], strict=False
    ):
        marked().convert(mode).save(file, kind)
    Image.fromarray(np.arange(800, dtype=np.uint16).reshape(20, 40) * 80).save(files[4])
    save_turned(files[5], 6)
    save_turned(files[6], 3)
    marked((80, 40)).save(files[7])
    with pytest.raises(InputError, match="is 80x40, but annotated as 40x20"):
        opened(root)
    [result] = check_parity(
        Request(root, profile="smoke", overrides=["train.batch=8"], rescale=True), ["1c"]
    )
    assert result.first_failure is None


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_image_is_refused_before_training(kind, root):
    Image.effect_noise((80, 60), 50).save(file := root / "train2017/1.png", kind)
    whole = file.read_bytes()
    file.write_bytes(whole + bytes(5000))  # as some cameras pad
    opened(root)
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"1\.png: is damaged or cut short"):
        opened(root)


def test_limits_are_refused_quickly(root, monkeypatch):
    Image.new("1", (13_000, 13_000)).save(root / "train2017/1.png")
    with pytest.raises(InputError, match="150,000,000 pixels"):
        opened(root)
    with (root / ANNOTATIONS.format("val")).open("r+b") as file:
        file.truncate(3 << 30)
    with pytest.raises(InputError, match="limit of 2048 MiB"):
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
    edit(
        root,
        "val",
        lambda content: [
            one.update(bbox=bad)
            for one, bad in zip(content["annotations"], [[], None], strict=False)
        ],
    )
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
    monkeypatch.setattr(inspection, "_MANY", 1)
    assert opened(root).fingerprint == clean.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(coco, "read_records", None)
        patch.setattr(inspection, "_ending", None)
        assert (opened(root).fingerprint, opened(root).notes) == (clean.fingerprint, clean.notes)
    Image.new("RGB", (80, 60)).save(root / "train2017/1.png")
    repainted = opened(root).fingerprint
    edit(root, "val", lambda content: content["annotations"][0].update(bbox=[5, 5, 30, 21]))
    assert len({clean.fingerprint, repainted, opened(root).fingerprint}) == 3


def test_the_fingerprint_is_the_one_that_released_runs_carry(real_data):
    """It is part of a run's name, so with another one `--resume` would not find the run."""
    assert opened(real_data / "bccd").fingerprint == "893d5f49e9"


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


def test_the_roboflow_export_trains_on_both_sides(real_data, command):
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
    rng, folder = np.random.default_rng(random.getrandbits(32)), tmp_path_factory.mktemp("case")
    truth = coco_file(
        [
            (
                200,
                200,
                [(*rng.uniform(0, 60, 2), *rng.uniform(10, 120, 2), 1 + k % 2) for k in range(5)],
            )
            for _ in range(5)
        ]
    )
    results = [
        {
            "image_id": one["image_id"],
            "category_id": one["category_id"],
            "bbox": list(one["bbox"] + rng.normal(0, 3, 4)),
            "score": rng.random(),
        }
        for one in truth["annotations"] * 2
    ]

    def scores(**how):
        for name, content in (("truth", truth), ("results", results)):
            text = json.dumps(content, ensure_ascii=False, indent=how.get("newline") and 1)
            (folder / name).write_text(text, **{"encoding": "utf-8"} | how)
        split = read_annotations(folder / "truth")
        found = [read_results(folder / "results", split, proposals=kind) for kind in (False, True)]
        written_back = {
            (one["image_id"], one["category_id"])
            for one in found[0].as_coco(split.image_ids, split.class_ids)
        }
        assert written_back == {
            (image["id"], category["id"])
            for image in truth["images"]
            for category in truth["categories"]
        }
        return [
            pytest.approx(summarise(split, one, proposals=bool(kind)).scores)
            for kind, one in enumerate(found)
        ]

    clean = [one.expected for one in scores()]
    for one in truth["images"]:
        one["id"] = new_ids[one["id"] + 1]
    for one in truth["categories"]:
        one["id"] = new_ids[one["id"] - 1]
    for one in truth["annotations"] + results:
        spell = str if quoted else lambda value: value
        one.update(
            id=0,
            image_id=spell(new_ids[one["image_id"] + 1]),
            category_id=new_ids[one["category_id"] - 1],
        )
        one["bbox"] = [spell(float(number)) for number in one["bbox"]]
    for records in (*truth.values(), results):
        random.shuffle(records)
    assert scores(encoding=encoding, newline="\r\n") == clean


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


def test_score_says_what_limits_a_score(command, tmp_path):
    truth = coco_file([(999, 999, [(6 * k, 0, 5, 5) for k in range(150)])])
    results = [one | {"score": 0.5} for one in truth["annotations"]]
    result = command(
        "score --json",
        write_json(tmp_path / "a.json", truth),
        write_json(tmp_path / "b.json", results),
    )
    assert (result.json["AR100"], result.json["APl"]) == (pytest.approx(100 * 100 / 150), None)
    assert all(
        words in result.err
        for words in ("150 small, 0 medium", "than the 100 detections", "149 of 150 scores tie")
    )


@pytest.mark.parametrize("row", ["1c", "joint"])
def test_an_images_answer_does_not_depend_on_its_neighbours(row, root, command, monkeypatch):
    from repro.backend.interface import Setup
    from repro.data.split import Detections

    write_split(
        root, [(60, 80, [(1, 1, 9, 9)]), (80, 50, []), (60, 75, []), (60, 80, [])], "val2017"
    )
    found = []
    for out in ("together", "alone"):
        weights = command(
            f"train --profile smoke --data data --json --set train.steps=0 --row {row} --out {out}"
        ).json["weights"]
        found.append(Detections.load(weights.replace("weights.safetensors", "predictions.npz")))
        monkeypatch.setattr(Setup, "pixels_per_pass", 1)
    torch.testing.assert_close(found[0].images, found[1].images)
    torch.testing.assert_close(found[0].scores, found[1].scores, rtol=0, atol=1e-5)


def test_without_images_or_their_sizes_boxes_still_count_as_trainable(command, tmp_path):
    content = coco_file([(60, 80, [(5, 5, 30, 20), (9, 9, 0.5, 4), (-9, -9, 5, 5)])])
    del content["images"][0]["width"]
    [counts] = (
        command("data check --no-images --json", write_json(tmp_path / "a.json", content))
        .json["splits"]
        .values()
    )
    assert (counts["trainable"], counts["dropped"]) == (1, 2)
