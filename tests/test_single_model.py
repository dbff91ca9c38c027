"""train, evaluate and predict, through the commands and through Python."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import share_alike, write_dataset, write_split
from PIL import Image

from repro import api


@pytest.mark.parametrize("row", ["1c", "2c", "joint"])
def test_train_evaluate_predict_and_score_tell_one_story(row, command, tmp_path):
    data = write_dataset(tmp_path / "data")
    trained = command("train --profile smoke --data data --json --row", row).json
    model = [
        tmp_path / trained["weights"],
        *(["--proposer", tmp_path / trained["proposer"]] if row == "2c" else []),
    ]

    assert command("evaluate --data data --json --out ours", *model).json.items() <= trained.items()
    assert command("evaluate --data data --impl mmdet --out theirs", *model).status == 0
    assert command("predict --out found --min-score 0", *model, data / "val2017").status == 0

    # Stored proposals are rounded and `predict`'s are not, which may swap nearly equal scores.
    assert share_alike(tmp_path / "ours/results.json", tmp_path / "theirs/results.json") > 0.98
    assert share_alike(tmp_path / "ours/results.json", tmp_path / "found/results.json") > 0.98
    files = data / "annotations/instances_val2017.json", tmp_path / "ours/results.json"
    assert (
        command("score --json", *files, "--proposals" if row == "1c" else "").json.items()
        <= trained.items()
    )
    drawn, original = (
        Image.open(file) for file in (tmp_path / "found/pictures/1.png.jpg", data / "val2017/1.png")
    )
    assert drawn.size == original.size


def test_predict_takes_any_folder_and_never_its_own_pictures(command, tmp_path):
    weights = tmp_path / command("train --profile smoke --json").json["weights"]
    (tmp_path / "photos/trip").mkdir(parents=True)
    Image.new("L", (300, 20), 90).save(tmp_path / "photos/trip/café.JPG")
    (tmp_path / "photos/notes.txt").write_text("not an image")
    (tmp_path / "photos/._café.JPG").write_text("macOS leaves these")

    for _ in range(2):
        results = command("predict", weights, "photos --out photos --json").json
        assert {(result["image_id"], result["file_name"]) for result in results} == {
            ("trip/café.JPG",) * 2
        }
    assert results == json.loads((tmp_path / "photos/results.json").read_text())
    assert all(
        x + w <= 300.01 and y + h <= 20.01 for x, y, w, h in (result["bbox"] for result in results)
    )

    shutil.copy(tmp_path / "photos/notes.txt", tmp_path / "photos/broken.png")
    assert "broken.png: not a readable image" in command("predict", weights, "photos").err


def test_a_wrong_model_file_is_explained(command, tmp_path):
    (tmp_path / "notes.safetensors").write_text("not weights")
    fast = tmp_path / command("train --profile smoke --row 2b --json").json["weights"]
    for weights, message in [
        ("notes.safetensors", "weights import"),
        ("gone", "Cannot read"),
        (fast, "--proposer"),
    ]:
        result = command("evaluate", weights)
        assert result.status == 2
        assert message in result.err


def test_the_python_interface(launched, tmp_path):
    data = write_dataset(tmp_path / "data")
    trained = api.train(data, profile="smoke", settings=["train.steps=2"], out=tmp_path)
    assert api.evaluate(trained.weights, data) == trained.scores

    predictor, file = api.Predictor(trained.weights), data / "val2017/1.png"
    assert predictor.classes == ["cat", "dog"]
    np.testing.assert_array_equal(
        predictor(file).boxes, predictor(np.array(Image.open(file))).boxes
    )
    with pytest.raises(api.ReproError, match="not normalised"):
        predictor(np.full((8, 8, 3), -1.0))


def test_the_pyramid_and_the_rpn_are_plain_modules():
    fpn, rpn = api.FPN({2: 8, 3: 16, 4: 32, 5: 64}), api.RPN(api.load_recipe("1c"))
    pyramid = fpn(
        {level: torch.randn(1, 2 << level, 128 >> level, 192 >> level) for level in range(2, 6)}
    )
    [(boxes, scores)] = rpn(pyramid, [(120, 190)])
    assert {level: maps.shape[1:] for level, maps in pyramid.items()} == {
        k: (256, 128 >> k, 192 >> k) for k in range(2, 7)
    }
    assert boxes.amax(dim=0)[2:].tolist() == [190, 120]
    assert scores.tolist() == sorted(scores.tolist(), reverse=True)


def test_no_image_that_a_model_was_trained_on_is_scored(command, tmp_path):
    write_split(tmp_path / "data", [(60, 80, [(5, 5, 30, 20 + k)]) for k in range(10)])
    weights = command("train --profile smoke --row 1c --data data --val-share 0.2 --json").json
    evaluate = "evaluate --data data", tmp_path / weights["weights"], "--val-share"

    assert command(*evaluate, "0.5 --json").json == command(*evaluate, "0.2 --json").json
    title = " ".join(command(*evaluate, "0.5").out.split())  # which a long path wraps
    assert "without 3 images that the model was trained on" in title


@pytest.mark.parametrize("row", ["1c", "2c", "joint"])
def test_a_model_gives_as_many_boxes_as_count_on_crowded_data(row, command, tmp_path):
    crowd = [(5 * (k % 18), 5 * (k // 18), 5, 5) for k in range(270)]
    for name in ("train2017", "val2017"):
        write_split(tmp_path / "data", [(80, 96, crowd)], name)
    trained = command("train --profile smoke --data data --json --row", row).json
    proposer = ["--proposer", tmp_path / trained["proposer"]] if row == "2c" else []
    evaluate = "evaluate --data data --out out", tmp_path / trained["weights"], *proposer

    assert "500 detections count" in trained["caps"]
    assert trained["caps"] in command(*evaluate).out
    boxes = len(json.loads((tmp_path / "out/results.json").read_text()))
    assert boxes > 1000 if row == "1c" else boxes == 500


def test_evaluate_replaces_only_its_own_results(command, tmp_path):
    evaluate = (
        "evaluate --out .",
        tmp_path / command("train --profile smoke --json").json["weights"],
    )
    assert [command(*evaluate).status for _ in range(2)] == [0, 0]
    (tmp_path / "results.json").write_text("[]")
    assert (command(*evaluate).status, (tmp_path / "results.json").read_text()) == (2, "[]")
