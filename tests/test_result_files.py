"""Result files as detectors write them: read if their meaning is clear, refused if it is wrong."""

import contextlib
import io
import json
import zipfile
from compression import bz2, gzip, lzma, zstd

import hotcoco
import numpy as np
import pytest
from data_files import annotation_file, edit, perfect_results
from helpers import coco_file, write_dataset, write_json
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from repro.data import content
from repro.data.coco import read_annotations, read_results
from repro.errors import InputError
from repro.harness.result_files import read_scored
from repro.metrics.caps import COCO_CAPS, caps_for
from repro.metrics.coco import Precision

SIZES = [(480, 640), (640, 427), (375, 500)]


@pytest.fixture
def score(command, tmp_path):
    def run(truth, results, flags="--json"):
        truth_file = write_json(tmp_path / "truth.json", truth)
        return command("score", truth_file, write_json(tmp_path / "results.json", results), flags)

    return run


def random_box(rng, height, width):
    extent = rng.uniform(0.05, 0.5, 2) * (width, height)
    return [*(rng.random(2) * ((width, height) - extent)).tolist(), *extent.tolist()]


def random_truth(rng, images=30, classes=4, most_objects=6):
    scenes = []
    for image in range(images):
        size = SIZES[image % len(SIZES)]
        labels = rng.integers(1, classes + 1, rng.integers(1, most_objects + 1)).tolist()
        scenes.append((*size, [(*random_box(rng, *size), label) for label in labels]))
    categories = [{"id": id_, "name": f"class {id_}"} for id_ in range(1, classes + 1)]
    return coco_file(scenes) | {"categories": categories}


def detector(rng, truth, recall=0.8, error=0.05, confusion=0.1, clutter=4):
    """Finds objects, with an `error` in shares of their size, among random boxes."""
    class_count = len(truth["categories"])
    results = []

    def add(image_id, category_id, box):
        record = {"image_id": image_id, "category_id": int(category_id), "bbox": list(box)}
        results.append(record | {"score": rng.random()})

    for annotation in truth["annotations"]:
        if rng.random() < recall:
            box = np.array(annotation["bbox"])
            box = np.abs(box + rng.normal(0, error, 4) * np.tile(box[2:], 2))
            is_confused = rng.random() < confusion
            label = rng.integers(class_count) + 1 if is_confused else annotation["category_id"]
            add(annotation["image_id"], label, box)
    for image in truth["images"]:
        for _ in range(clutter):
            box = random_box(rng, image["height"], image["width"])
            add(image["id"], rng.integers(class_count) + 1, box)
    return results


@pytest.fixture
def case():
    rng = np.random.default_rng(0)
    truth = random_truth(rng)
    return truth, detector(rng, truth)


def rewrite_boxes(records, truth, change):
    sizes = {image["id"]: np.array([image["width"], image["height"]]) for image in truth["images"]}
    for record in records:
        start, extent = np.reshape(record["bbox"], (2, 2))
        record["bbox"] = np.concatenate(change(start, extent, sizes[record["image_id"]])).tolist()


def letterboxed(start, extent, size):
    scale = 640 / size.max()
    return start * scale + (640 - size * scale) / 2, extent * scale


BOX_FAULTS = {
    "are corners [x1, y1, x2, y2].": lambda xy, wh, size: (xy, xy + wh),
    "are centres [cx, cy, width, height].": lambda xy, wh, size: (xy + wh / 2, wh),
    "height] in fractions": lambda xy, wh, size: (xy / size, wh / size),
    "height] in percent": lambda xy, wh, size: (100 * xy / size, 100 * wh / size),
    "[cx, cy, width, height] in fractions": lambda xy, wh, size: ((xy + wh / 2) / size, wh / size),
    "[y1, x1, y2, x2]": lambda xy, wh, size: ((xy / size)[::-1], ((xy + wh) / size)[::-1]),
    "times the scale": lambda xy, wh, size: (xy / 2, wh / 2),
    "shorter side of about": lambda xy, wh, size: (xy * 800 / size.min(), wh * 800 / size.min()),
    "stretched to about": lambda xy, wh, size: (xy * 300 / size, (xy + wh) * 300 / size),
    "padded to 640x640": letterboxed,
}


@pytest.mark.parametrize("words", BOX_FAULTS)
@pytest.mark.parametrize("flags", ["", "--proposals"])
def test_results_in_another_convention_unit_or_scale_are_refused(words, flags, case, score):
    truth, results = case
    rewrite_boxes(results, truth, BOX_FAULTS[words])
    result = score(truth, results, flags)
    assert result.status == 2
    assert "results.json: the boxes" in result.err
    assert words in result.err


@pytest.mark.parametrize(
    ("fault", "words"),
    list(zip(BOX_FAULTS.values(), ["corners", "centre", "fractions", "percent"], strict=False)),
)
def test_truth_in_another_convention_or_unit_is_refused(fault, words, case, score):
    truth, results = case
    rewrite_boxes(truth["annotations"], truth, fault)
    result = score(truth, results)
    assert result.status == 2
    assert "truth.json" in result.err
    assert words in result.err


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("category_id", lambda id_: id_ - 1, "class ids are 1 too low"),
        ("category_id", lambda id_: id_ + 1, "class ids are 1 too high"),
        ("category_id", lambda id_: 5 - id_, "4 is class 1, whose id is 1"),
        ("image_id", lambda id_: id_ - 1, "image ids are 1 too low"),
    ],
)
def test_shifted_ids_are_refused(key, change, words, case, score):
    truth, results = case
    result = score(truth, [record | {key: change(record[key])} for record in results])
    assert result.status == 2
    assert words in result.err


def test_two_faults_at_once_are_both_named(case, score):
    truth, results = case
    rewrite_boxes(results, truth, BOX_FAULTS["[cx, cy, width, height] in fractions"])
    result = score(truth, [row | {"category_id": row["category_id"] - 1} for row in results])
    assert "centres" in result.err
    assert "1 too low" in result.err


def test_a_real_detector_that_counts_cocos_classes_is_refused(real_data, score):
    folder = real_data / "detections/yolov8n"
    truth = json.loads((folder / "instances_val2017_500.json").read_text())
    ids = sorted(category["id"] for category in truth["categories"])
    results = json.loads((folder / "results_640.json").read_text())
    for record in results:
        record["category_id"] = ids.index(record["category_id"])
    assert "count the classes in order of id from 0" in score(truth, results).err


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    images=st.sampled_from([1, 2, 4, 10, 40]),
    classes=st.sampled_from([1, 2, 3, 10]),
    most_objects=st.sampled_from([1, 3, 12]),
    recall=st.sampled_from([0, 0.1, 0.5, 1]),
    error=st.sampled_from([0, 0.1, 0.3, 1]),
    confusion=st.sampled_from([0, 0.5, 1]),
    clutter=st.sampled_from([0, 2, 30]),
)
def test_a_weak_detector_is_never_refused(
    tmp_path_factory, seed, images, classes, most_objects, **skill
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("case")
    truth = random_truth(rng, images, classes, most_objects)
    results = detector(rng, truth, **skill)
    files = write_json(folder / "truth.json", truth), write_json(folder / "results.json", results)
    assert len(read_scored(*files, proposals=False).detections.scores) == len(results)


@pytest.mark.parametrize("flags", ["--json", "--json --proposals"])
def test_results_for_some_images_are_scored_on_all_and_on_those(flags, case, score):
    truth, results = case
    results = [record for record in results if record["image_id"] <= 5]
    part = truth | {
        "images": truth["images"][:5],
        "annotations": [record for record in truth["annotations"] if record["image_id"] <= 5],
    }
    alone = score(part, results, flags).json
    both = score(truth, results, flags).json
    assert both["on_images_with_results"] == pytest.approx({"images": 5} | alone)
    assert both["AR100"] < alone["AR100"] / 2


@pytest.mark.parametrize(
    ("name", "id_"), [("shelf_{}.png", "shelf_{}"), ("a/000{}00.jpg", "{}00"), ("{}.x.PNG", "{}.x")]
)
def test_an_image_id_may_be_the_stem_of_its_file(name, id_, case, score):
    truth, results = case
    expected = score(truth, results).json
    for image in truth["images"]:
        image["file_name"] = name.format(image["id"])
    by_stem = [record | {"image_id": id_.format(record["image_id"])} for record in results]
    assert score(truth, by_stem).json == expected


def test_what_predict_writes_scores_as_evaluate_does(command, tmp_path):
    def renumber(truth):
        """Files are named by other images' ids, and classes numbered unlike in training."""
        for image in truth["images"]:
            image["id"] = image["id"] % 3 + 1
        for category in truth["categories"]:
            category["id"] = 3 - category["id"]
        for annotation in truth["annotations"]:
            annotation["image_id"] = annotation["image_id"] % 3 + 1
            annotation["category_id"] = 3 - annotation["category_id"]

    root = write_dataset(tmp_path / "data")
    weights = command("train --profile smoke --data data --json").json["weights"]
    assert command("predict --no-pictures --out found", weights, "data/val2017").status == 0
    # The model's own best boxes as the truth, so that the score is far from 0.
    found = json.loads((tmp_path / "found/results.json").read_text())
    edit(root, "val", lambda truth: truth.update(annotations=found[::5]))
    edit(root, "val", renumber)

    evaluated = command("evaluate --json --data data", weights).json
    scored = command("score --json", annotation_file(root, "val"), "found/results.json").json
    assert evaluated["AP"] > 5
    assert scored == pytest.approx(evaluated, abs=1e-6)


def test_file_names_are_matched_by_their_ends_and_never_guessed(score):
    truth = coco_file([(99, 99, [(5, 5, 30, 30)]), (99, 99, [(50, 50, 30, 30)])])
    truth["images"][0]["file_name"] = "day/1.png"
    truth["images"][1]["file_name"] = "night/1.png"
    first, second = perfect_results(truth)
    day, night = first | {"file_name": "C:\\Day\\1.png"}, second | {"file_name": "x/night/1.png"}
    result = score(truth, [day, night, first | {"file_name": "extra.png"}])
    assert result.json["AP"] == pytest.approx(100)
    assert "do not list (1): extra.png" in result.err
    assert "the same annotated" in score(truth, [night, night | {"file_name": "y/night/1.png"}]).err


def test_a_file_name_needs_no_id_and_other_fields_do_no_harm(case, score):
    truth, results = case
    expected = score(truth, results).json
    for record in results:
        record["file_name"] = f"{record.pop('image_id')}.png"
        record["category"] = {"colour": "red"}
    assert score(truth, results).json == expected


def test_a_class_name_may_be_spelled_in_another_way(score):
    truth = coco_file([(99, 99, [(5, 5, 30, 30, 1), (50, 50, 30, 30, 2)])])
    truth["categories"] = [{"id": 1, "name": "caf\u00e9"}, {"id": 2, "name": "traffic light"}]
    names = "cafe\u0301", "Traffic\u00a0Light "
    records = zip(perfect_results(truth), names, strict=True)
    results = [record | {"category_id": 9, "category": name} for record, name in records]
    assert score(truth, results).json["AP"] == pytest.approx(100)


def test_a_class_that_the_truth_lacks_is_left_out_and_named(case, score):
    truth, results = case
    result = score(truth, [*results, results[0] | {"category_id": 77}])
    assert result.json == score(truth, results).json
    assert f"77 (1 of {len(results) + 1} detections)" in result.err


def zipped(text):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("results.json", text)
    return packed.getvalue()


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, zstd.compress, zipped]
)
def test_compressed_files_are_read(pack, case, score, command, tmp_path, monkeypatch):
    expected = score(*case).json
    for name, records in zip(("truth", "results"), case, strict=True):
        (tmp_path / name).write_bytes(pack(json.dumps(records).encode()))
    assert command("score --json truth results").json == expected

    packed = (tmp_path / "results").read_bytes()
    (tmp_path / "cut").write_bytes(packed[: len(packed) // 2])
    assert "Cannot unpack cut" in command("score truth cut").err
    monkeypatch.setattr(content, "MAX_JSON_BYTES", len(packed))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        content.read_unpacked(tmp_path / "results")


def test_results_inside_an_object_are_read_by_its_own_ids(case, score):
    truth, results = case
    expected = score(truth, results).json
    assert score(truth, {"model": "mine", "Predictions": results}).json == expected
    wrapper = {
        "images": [image | {"id": 31 - image["id"]} for image in truth["images"]],
        "categories": [record | {"id": record["id"] - 1} for record in truth["categories"]],
        "annotations": [
            record | {"image_id": 31 - record["image_id"], "category_id": record["category_id"] - 1}
            for record in results
        ],
    }
    assert score(truth, wrapper).json == expected


def test_boxes_are_taken_from_polygons_and_masks(score):
    truth = coco_file([(80, 90, [(10, 20, 30, 40)])] * 3)
    results = perfect_results(truth)
    mask = np.zeros((80, 90), dtype=np.uint8, order="F")
    mask[20:60, 10:40] = 1
    edges = np.flatnonzero(np.diff(mask.ravel("F"))) + 1
    shapes = [
        [[10, 20, 25, 20, 10, 30], [40, 60, 30, 60, 40, 50]],
        {"size": [80, 90], "counts": coco_mask.encode(mask)["counts"].decode()},
        {"size": [80, 90], "counts": np.diff([0, *edges, mask.size]).tolist()},
    ]

    def shaped(records, **box):
        bare = [{key: record[key] for key in record if key != "bbox"} for record in records]
        return [
            row | box | {"segmentation": shape} for row, shape in zip(bare, shapes, strict=True)
        ]

    for case in (
        (truth, shaped(results)),
        (truth | {"annotations": shaped(truth["annotations"])}, results),
        (truth | {"annotations": shaped(truth["annotations"], bbox=[])}, results),
    ):
        assert score(*case).json["AP"] == pytest.approx(100)


@pytest.mark.parametrize("area", [1, 0.04, 240 * 320])
def test_an_area_that_no_mask_could_have_is_replaced(area, score):
    truth = coco_file([(240, 320, [(20, 40, 60, 50)])] * 3)
    for annotation in truth["annotations"]:
        annotation["area"] = area
    result = score(truth, perfect_results(truth))
    assert [result.json[key] for key in ("APs", "APm", "APl")] == [None, pytest.approx(100), None]
    assert "width times height (3)" in result.err


@pytest.mark.parametrize(
    "flag", [{"ignore": 1}, {"difficult": "1"}, {"attributes": {"difficult": True}}]
)
def test_a_flagged_object_is_neither_missed_nor_a_false_positive(flag, score):
    truth = coco_file([(99, 99, [(5, 5, 30, 30), (50, 50, 30, 30), (5, 50, 30, 30, 2)])])
    results = perfect_results(truth)
    truth["annotations"][0] |= flag
    truth["annotations"][1] |= {"ignore": "0", "difficult": False}
    truth["annotations"][2] |= {"iscrowd": 1}
    assert score(truth, results[:2]).json["AP"] == pytest.approx(100)
    result = score(truth, results[1:2])
    assert result.json["AP"] == pytest.approx(100)
    assert "like crowds neither trained on nor scored (1)" in result.err
    assert "all crowds or flagged, so neither trained on nor scored (1): dog" in result.err


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_lvis_data_scores_as_in_hotcocos_lvis_evaluator(seed, scorer, score, tmp_path):
    rng = np.random.default_rng(seed)
    truth = random_truth(rng, images=6, most_objects=4)
    for image in truth["images"]:
        objects = [record for record in truth["annotations"] if record["image_id"] == image["id"]]
        present = {record["category_id"] for record in objects}
        image["coco_url"] = f"http://example.invalid/val2017/{image.pop('file_name')}"
        image["neg_category_ids"] = [k for k in {1, 2, 3, 4} - present if rng.random() < 0.5]
        image["not_exhaustive_category_ids"] = [k for k in present if rng.random() < 0.3]
    results = detector(rng, truth, clutter=330 if seed == 0 else 5)
    scores = score(truth, results, f"--json --scorer {scorer}").json
    assert "LVIS" in scores["caps"]

    with contextlib.redirect_stdout(io.StringIO()):
        lvis = hotcoco.LVIS(str(tmp_path / "truth.json"))
        found = hotcoco.LVISResults(lvis, str(tmp_path / "results.json"))
        evaluation = hotcoco.LVISEval(lvis, found, "bbox")
        evaluation.run()
    assert scores["AP"] == pytest.approx(100 * evaluation.get_results()["AP"])
    split = read_annotations(tmp_path / "truth.json")
    assert split.files[0] == "val2017/1.png"
    as_in_evaluate = Precision(split, read_results(tmp_path / "results.json", split))
    assert as_in_evaluate.scores()["AP"] == pytest.approx(scores["AP"])


def dense_truth(objects):
    return coco_file([(999, 999, [(9 * (k % 99), 9 * (k // 99), 5, 5) for k in range(objects)])])


@pytest.mark.parametrize(
    ("flags", "key"),
    [("", "AP"), ("--proposals", "AR1000"), ("--proposals --matching coco", "AR1000")],
)
def test_the_caps_fit_the_data_and_are_labelled(flags, key, score):
    truth = dense_truth(1100)
    result = score(truth, perfect_results(truth), f"--json {flags}")
    assert result.json[key] == pytest.approx(100)
    assert "1,700 detections" in result.json["caps"]
    assert "8,500 proposals" in score(truth, perfect_results(truth), flags).out


def test_cocos_caps_stay_wherever_they_fit(tmp_path):
    assert (
        caps_for(read_annotations(write_json(tmp_path / "a.json", dense_truth(100)))) == COCO_CAPS
    )
    assert COCO_CAPS.label() == ""


def test_ties_and_classes_that_are_never_found_are_named(score):
    truth = coco_file([(99, 99, [(5, 5, 9, 9), (30, 5, 9, 9), (60, 5, 9, 9, 2)])])
    tied = [record | {"score": 0.5} for record in perfect_results(truth)[:2]]
    notes = score(truth, tied).err
    assert "3 small, 0 medium" in notes
    assert "1 of 2 scores tie" in notes
    assert "no detection: dog" in notes
