import base64
import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import coco_file, write_dataset, write_json
from made_up_detector import detect, scenes, without_class
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from repro.harness.result_files import read_scored
from repro.metrics.breakdown import break_down
from repro.metrics.by_image import weighted_precision, weighted_recall
from repro.metrics.coco import Precision
from repro.metrics.recall import BestPairRecall

COMPARE = "compare a.json b.json --truth truth.json --out out"
CAT, DOG = (10, 10, 40, 40, 1), (100, 100, 40, 40, 2)


@pytest.fixture
def compare(command, tmp_path):
    """Runs the command on the contents of three files."""

    def run(truth, a, b, *flags):
        for name, content in {"truth": truth, "a": a, "b": b}.items():
            write_json(tmp_path / f"{name}.json", content)
        return command(COMPARE, *flags)

    return run


def result(box, score=0.9, image=1):
    return {"image_id": image, "category_id": box[4], "bbox": list(box[:4]), "score": score}


def read(folder, truth, results):
    files = write_json(folder / "truth.json", truth), write_json(folder / "results.json", results)
    scored = read_scored(*files, proposals=False)
    return scored.truth, scored.detections


def read_csv(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def repeated(truth, results, counts):
    """The same files with each image as often as `counts` says."""
    images, annotations, copies = [], [], []
    for image in np.repeat(truth["images"], counts):
        id_ = len(images) + 1
        images.append(image | {"id": id_, "file_name": f"{id_}.png"})
        for originals, into in ((truth["annotations"], annotations), (results, copies)):
            into += [box | {"image_id": id_} for box in originals if box["image_id"] == image["id"]]
    annotations = [box | {"id": id_} for id_, box in enumerate(annotations, start=1)]
    return truth | {"images": images, "annotations": annotations}, copies


@pytest.mark.parametrize("seed", range(4))
def test_weighting_images_gives_the_scores_of_repeating_them(seed, tmp_path):
    truth = scenes(12, classes=3)
    results = detect(truth, seed, missed=0.2)
    counts = np.random.default_rng(seed).integers(0, 4, (3, 12))
    counts[2] = [2] + [0] * 11
    resamples = [read(tmp_path, *repeated(truth, results, row)) for row in counts]
    whole = read(tmp_path, truth, results)
    precisions = [Precision(*resample).scores()["AP"] for resample in resamples]
    recalls = [BestPairRecall(*resample).average(1000) for resample in resamples]
    assert weighted_precision(*whole)(counts) == pytest.approx(precisions)
    assert weighted_recall(*whole)(counts) == pytest.approx(recalls)


def test_only_the_best_100_of_a_class_count_in_a_resample(tmp_path):
    objects = [(0, 0, 9, 9, 1), (50, 50, 9, 9, 1)]
    boxes = [(100, 100, 9, 9, 1)] * 99 + objects
    results = [result(box, 1 - rank / 200) for rank, box in enumerate(boxes)]
    precision = weighted_precision(*read(tmp_path, coco_file([(200, 200, objects)]), results))
    assert precision(np.array([[1]])) == pytest.approx([51 / 101])


def test_scores_by_class_and_by_own_sizes_are_those_of_pycocotools(compare, tmp_path):
    truth = scenes(30, classes=5)
    found = compare(truth, detect(truth), detect(truth, 1, 0.3), "--sizes 38,30 --json").json
    coco = COCO(tmp_path / "truth.json")
    for key in "ab":
        oracle = COCOeval(coco, coco.loadRes(str(tmp_path / f"{key}.json")), "bbox")
        oracle.params.areaRng = [[0, 1e10], [0, 30**2], [30**2, 38**2], [38**2, 1e10]]
        oracle.evaluate()
        oracle.accumulate()
        precision = np.ma.masked_equal(oracle.eval["precision"][..., -1], -1) * 100
        by_name = sorted(found["by_class"], key=lambda row: row["name"])
        assert [row[key] for row in found["scores"]] == pytest.approx(
            [precision[..., 0].mean(), precision[0, ..., 0].mean(), precision[5, ..., 0].mean()]
        )
        assert [row[key] for row in by_name] == pytest.approx(
            [precision[:, :, label, 0].mean() for label in range(5)]
        )
        assert [row[key] for row in found["by_size"]] == pytest.approx(
            [precision[..., size].mean() for size in (1, 2, 3)]
        )
    assert found["low"] < found["b"] - found["a"] == found["difference"] < found["high"] < 0
    assert found["verdict"] == "worse"
    assert sum(cell["count_b"] for cell in found["confusion"] if cell["object"]) == found["objects"]


def test_proposals_get_the_recalls_of_score(compare, command):
    truth = scenes(20)
    found = compare(truth, detect(truth), detect(truth, 1, 0.5), "--proposals --json").json
    scores = command("score truth.json b.json --proposals --json").json
    assert (found["metric"], found["confusion"]) == ("AR1000", [])
    assert [row["b"] for row in (found, *found["by_size"])] == pytest.approx(
        [scores[f"AR1000{size}"] for size in ("", "s", "m", "l")]
    )
    pooled = sum(row["b"] * row["objects"] for row in found["by_class"]) / found["objects"]
    assert pooled == pytest.approx(found["b"])


def test_the_interval_of_equal_detectors_seldom_leaves_out_zero(tmp_path):
    content = scenes(30)
    detectors = [read(tmp_path, content, detect(content, seed, 0.2)) for seed in range(80)]
    verdicts = [
        break_down(truth, a, b, proposals=True).headline.verdict
        for (truth, a), (_, b) in zip(detectors[::2], detectors[1::2], strict=True)
    ]
    assert verdicts.count("unclear") >= 34  # at 95%, fewer come once in 300 draws


def test_the_same_file_twice_shows_no_change(compare, tmp_path):
    truth = scenes(20)
    assert compare(truth, detect(truth), []).status == 0
    assert (tmp_path / "out/moved-1.jpg").exists()
    found = compare(truth, detect(truth), detect(truth), "--json").json
    assert (found["verdict"], found["difference"], found["changed_images"]) == ("same", 0, [])
    assert not (tmp_path / "out/moved-1.jpg").exists()


@pytest.mark.parametrize(
    ("error", "boxes"),
    [
        ("class", [(10, 10, 40, 40, 2), DOG]),
        ("position", [(30, 10, 40, 40, 1), DOG]),
        ("class and position", [(30, 10, 40, 40, 2), CAT, DOG]),
        ("duplicate", [CAT, CAT, DOG]),
        ("background", [(150, 10, 40, 40, 1), CAT, DOG]),
        ("miss", [DOG]),
        ("loose fit", [(20, 10, 40, 40, 1), DOG]),
    ],
)
def test_each_type_of_error_is_named_and_its_image_shown(error, boxes, compare):
    truth = coco_file([(200, 200, [CAT, DOG])] * 3)
    rest = [result(box, 0.8, image) for image in (1, 3) for box in (CAT, DOG)]
    right = [result(box, 0.9, 2) for box in (CAT, DOG)]
    wrong = [result(box, 0.9, 2) for box in boxes]
    found = compare(truth, right + rest, wrong + rest, "--json").json
    counted = {row["error"]: row["count_b"] for row in found["by_error"] if row["count_b"]}
    assert counted == {error: 1}
    assert [row["error"] for row in found["by_error"] if row["cost_b"] > 1e-6] == [error]
    assert [row["image"] for row in found["changed_images"]] == ["2.png"]
    assert (found["low"], found["verdict"]) == (None, None)  # three images are too few


def test_a_lost_class_costs_its_share_as_misses(compare):
    perfect = [result(CAT), result(DOG)]
    found = compare(coco_file([(200, 200, [CAT, DOG])]), perfect, perfect[:1], "--json").json
    costs = {row["error"]: row["cost_b"] for row in found["by_error"] if row["cost_b"]}
    assert costs == {"miss": pytest.approx(50)}


@pytest.mark.parametrize("scale", [1, 0.01])
def test_confusion_has_objects_in_rows_at_any_scale_of_scores(scale, compare):
    a = [result(CAT), result(DOG)]
    b = [result((*CAT[:4], 2), 0.9 * scale), result(DOG, 0.9 * scale)]
    found = compare(coco_file([(200, 200, [CAT, DOG])]), a, b, "--json").json
    assert [tuple(cell.values()) for cell in found["confusion"]] == [
        ("cat", "cat", 1, 0),
        ("cat", "dog", 0, 1),
        ("dog", "dog", 1, 1),
    ]


def test_a_crowded_image_is_scored_as_score_does(compare, command):
    objects = [(10 * column, 10 * row, 8, 8, 1) for row in range(35) for column in range(35)]
    perfect = [result(box, 1 - rank / 2000) for rank, box in enumerate(objects)]
    for flags in ("--json", "--json --proposals"):
        found = compare(coco_file([(350, 350, objects)]), perfect, perfect[:900], flags).json
        assert found["a"] == pytest.approx(100)
        assert found["b"] == pytest.approx(
            command("score truth.json b.json", flags).json[found["metric"]]
        )


def test_lvis_data_is_scored_as_score_does(compare, command):
    truth = coco_file([(200, 200, [CAT]), (200, 200, [DOG]), (200, 200, [CAT])])
    for image, incomplete in zip(truth["images"], ([1], [], []), strict=True):
        image |= {"neg_category_ids": [], "not_exhaustive_category_ids": incomplete}
    right = [result(CAT, 0.5, 1), result(DOG, 0.5, 2), result(CAT, 0.5, 3)]
    forgiven = [result(DOG, 0.9, 1), result((*DOG[:4], 1), 0.9, 1)]
    false = result((*DOG[:4], 1), 0.9, 3)
    found = compare(truth, right + forgiven, [*right, false], "--json").json
    assert found["a"] == pytest.approx(100)
    assert found["b"] == pytest.approx(command("score truth.json b.json --json").json["AP"])
    assert [row["image"] for row in found["changed_images"]] == ["3.png"]


def test_files_hold_every_class_and_names_stay_text(compare, tmp_path):
    truth = scenes(40, classes=30, crowds=False)
    name = truth["categories"][0]["name"] = "=<script>[/b]"
    Image.new("RGB", (200, 200), "blue").save(tmp_path / "1.png")
    for image in truth["images"][1:]:
        (tmp_path / image["file_name"]).hardlink_to(tmp_path / "1.png")
    shown = compare(truth, detect(truth), without_class(detect(truth), 1)).out
    assert name in shown
    assert "1 of 30 classes moved" in shown

    classes = [row for row in read_csv(tmp_path / "out/compare.csv") if row["group"] == "class"]
    assert (len(classes), classes[0]["name"], classes[0]["b"]) == (30, f"'{name}", "0.0")
    assert len(read_csv(tmp_path / "out/compare-errors.csv")) == 7
    page = (tmp_path / "out/compare.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "class 30" in page
    pictures = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    assert len(pictures) == page.count("src=") == 6
    colour = np.median(Image.open(io.BytesIO(base64.b64decode(pictures[0]))), axis=(0, 1))
    assert colour == pytest.approx([0, 0, 255], abs=5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare a.json b.json", "--truth"),
        ("compare a.json c.json --truth truth.json", "no file or folder c.json"),
        ("compare . .", "not a finished run"),
        (f"{COMPARE} --sizes 8,big", "--sizes takes"),
        (f"{COMPARE} --sizes 0,nan", "--sizes takes"),
        (f"{COMPARE} --data .", "go with models"),
        (f"{COMPARE} --proposer a.json", "Fast R-CNN"),
        (f"{COMPARE} --val-images nowhere", "no folder nowhere"),
        (f"{COMPARE} --out a.json", "is a file"),
    ],
)
def test_bad_input_is_named(arguments, message, command, tmp_path):
    write_json(tmp_path / "truth.json", coco_file([(200, 200, [CAT])]))
    for name in "ab":
        write_json(tmp_path / f"{name}.json", [result(CAT)])
    refused = command(arguments)
    assert refused.status == 2
    assert message in refused.err


def test_a_run_its_model_and_its_result_file_are_the_same(command, tmp_path):
    write_dataset(tmp_path / "data")
    train = "train --profile smoke --data data --out runs --json --set input.val_images=2"
    trained = command(train).json
    model = Path(trained["weights"])
    assert command("evaluate", model, "--data data --out scored").status == 0
    truth = "--truth data/annotations/instances_val2017.json"
    for other in ((model.parent,), (model, "--data data"), ("scored/results.json", truth)):
        found = command("compare", model.parent, *other, "--json").json
        assert (found["images"], found["changed_images"]) == (2, [])
        assert [found["a"], found["b"]] == pytest.approx([trained["AP"]] * 2)
    assert "Only the 2 images" in " ".join(found["notes"])

    rpn = Path(command(train, "--row 1c").json["weights"]).parent
    assert "add --proposals" in command("compare", rpn, model.parent).err
    assert command("compare", rpn, model.parent, "--proposals --json").json["metric"] == "AR1000"
    edited = json.loads((tmp_path / "data/annotations/instances_val2017.json").read_text())
    for annotation in edited["annotations"]:
        annotation["bbox"][0] += 1
    write_json(tmp_path / "edited.json", edited)
    refused = command("compare", model.parent, "scored/results.json --truth edited.json")
    assert "not scored on the same annotations" in refused.err
