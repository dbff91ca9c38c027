import json
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import write_dataset, write_json
from made_up_detector import detect, scenes, with_class_shifted, without_class
from scipy import stats

from repro.backend import weights
from repro.harness.gate import judge, reference
from repro.harness.gate.measure import measure_results
from repro.harness.gate.reference import Scored, code_digests
from repro.harness.result_files import read_scored
from repro.kernels import sparse_pooling
from repro.metrics import breakdown
from repro.metrics.significance import paired_change
from repro.model import roi_head, rpn

ROOT = Path(__file__).parent.parent
COMMITTED = ROOT / "results/gate/faster.json"
STUDY = runpy.run_path(str(ROOT / "benchmarks/gate_study.py"))
CHANGES = STUDY["FAULTS"] | STUDY["HARMLESS"]
RECORD = "gate record gate.json --profile smoke --task rpn --seeds 2 --set train.steps=1"
RESULT_FILES = "--truth truth.json --results results.json"
VERDICTS = {0: "pass", 1: "fail", 3: "inconclusive"}


def write_files(folder, truth, results):
    return write_json(folder / "truth.json", truth), write_json(folder / "results.json", results)


def judge_of(folder, truth, old_results, task="faster"):
    """A function from new results, or their boxes, to the names of the checks that they fail."""
    old = read_scored(*write_files(folder, truth, old_results), proposals=task == "rpn")
    recorded = measure_results(old, "truth.json", task).reference

    def failed(new):
        if isinstance(new, list):
            new = read_scored(*write_files(folder, truth, new), proposals=task == "rpn").detections
        checks = judge.result_files(recorded, old.truth, (old.detections, new), margin=1)
        return [check.part for check in checks if check.verdict == "fail"]

    return failed


def failed_checks(result):
    assert result.status == 1, result.err
    return [check for check in json.loads(result.out)["checks"] if check["verdict"] == "fail"]


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(breakdown, "RESAMPLES", 100)


def test_the_interval_is_scipys_paired_one():
    old = [50, 52, 49, 51, 50.5]
    new = [49.8, 52.3, 48.1, 50.6, 50.6]
    change = paired_change(old, new, margin=0.5)
    expected = stats.ttest_rel(new, old).confidence_interval()
    assert (change.low, change.high) == pytest.approx(expected)
    assert [change.verdict(margin) for margin in (0.5, 1)] == ["inconclusive", "pass"]


@pytest.mark.parametrize("noise", [0.2, 0.5, 2.5])
@pytest.mark.parametrize("seeds", [2, 5, 10])
def test_false_passes_and_false_fails_are_each_rarer_than_one_in_twenty(noise, seeds):
    rng = np.random.default_rng(0)

    def verdicts(drop):
        return [
            paired_change(np.zeros(seeds), rng.normal(-drop, noise, seeds), 1).verdict(1)
            for _ in range(400)
        ]

    assert verdicts(drop=1).count("pass") <= 20
    assert verdicts(drop=0).count("fail") <= 20
    if noise <= 0.5 and seeds >= 5:
        assert verdicts(drop=2).count("fail") > 390


def test_the_further_seeds_that_it_asks_for_usually_settle_it():
    change = paired_change([0] * 5, [-1.5, -0.7, 0, 0.7, 1.5], 1)
    assert change.verdict(1) == "inconclusive"
    rng = np.random.default_rng(0)
    seeds = 5 + change.more_seeds
    verdicts = [
        paired_change(np.zeros(seeds), rng.normal(0, 1.17, seeds), 1).verdict(1) for _ in range(300)
    ]
    assert verdicts.count("pass") / 300 == pytest.approx(0.82, abs=0.08)


@pytest.mark.parametrize("task", ["rpn", "faster"])
@pytest.mark.parametrize(("images_lost", "status"), [(0, 0), (1, 3), (20, 1), (60, 1)])
def test_anyones_result_files(images_lost, status, task, command, tmp_path):
    truth = scenes(60)
    write_files(tmp_path, truth, detect(truth))
    assert command("gate record gate.json", RESULT_FILES, "--task", task).status == 0
    write_files(tmp_path, truth, [box for box in detect(truth) if box["image_id"] > images_lost])
    result = command("gate check gate.json --json --out out", RESULT_FILES)
    assert (result.status, json.loads(result.out)["verdict"]) == (status, VERDICTS[status])
    suite = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert (int(suite.get("failures")), int(suite.get("errors"))) == (status == 1, status == 3)
    assert (tmp_path / "out/moved-1.jpg").exists() == bool(status)

    write_files(tmp_path, scenes(59), detect(scenes(59)))
    assert "data is not the reference's" in command("gate check gate.json", RESULT_FILES).err


def test_a_failed_gate_shows_the_breakdown_of_compare(command, tmp_path):
    truth = scenes(100, classes=80)
    write_json(tmp_path / "old.json", detect(truth))
    write_files(tmp_path, truth, without_class(detect(truth), 1))
    assert command("gate record gate.json --truth truth.json --results old.json").status == 0
    gate = command("gate check gate.json --json --out out", RESULT_FILES)
    assert [check["part"] for check in failed_checks(gate)] == ["class class 1"]
    compared = command("compare old.json results.json --truth truth.json --json").json
    assert json.loads(gate.out)["breakdown"] == compared | {"notes": []}
    assert (tmp_path / "out/compare.html").exists()
    assert "Confusion matrix" in (tmp_path / "out/gate.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("fault", [without_class, with_class_shifted])
@pytest.mark.parametrize("task", ["rpn", "faster"])
def test_any_of_80_classes_lost_or_shifted_fails(fault, task, few_resamples, tmp_path):
    truth = scenes(100, classes=80, crowds=False)
    results = detect(truth)
    failed = judge_of(tmp_path, truth, results, task)
    counts = np.bincount([annotation["category_id"] for annotation in truth["annotations"]])
    _, class_ids = np.unique(counts, return_index=True)  # one class for each number of objects
    assert counts[class_ids[1]] == 1
    assert [id_ for id_ in class_ids[1::2] if not failed(fault(results, id_))] == []


@pytest.mark.parametrize("fault", [without_class, with_class_shifted])
def test_a_lost_class_fails_amid_the_noise_of_another_run(fault, few_resamples, tmp_path):
    truth = scenes(200, classes=80)
    failed = judge_of(tmp_path, truth, detect(truth, seed=0))
    assert failed(fault(detect(truth, seed=1), 3)) == ["class class 3"]


def test_a_common_class_ranked_below_false_boxes_fails(few_resamples, tmp_path):
    truth = scenes(100, classes=80)
    false = {"category_id": 1, "bbox": [0, 0, 5, 5], "score": 1}
    flooded = detect(truth) + [false | {"image_id": image["id"]} for image in truth["images"]]
    assert judge_of(tmp_path, truth, detect(truth))(flooded) == ["class class 1"]


@pytest.mark.parametrize(("task", "classes"), [("rpn", 2), ("faster", 2), ("faster", 20)])
def test_equally_good_result_files_seldom_fail(task, classes, few_resamples, tmp_path):
    truth = scenes(60, classes)
    failures = [
        judge_of(tmp_path, truth, detect(truth, seed, 0.1), task)(detect(truth, seed + 1, 0.1))
        for seed in range(0, 60, 2)
    ]
    assert sum(map(bool, failures)) <= 3  # 2.5% of 30 exceeds this once in 150 draws


@pytest.mark.slow
def test_every_class_of_a_real_detector_fails_when_lost_or_shifted(
    real_data, few_resamples, tmp_path
):
    folder = real_data / "detections/yolov8n"
    files = folder / "instances_val2017_500.json", folder / "results_640.json"
    truth, results = (json.loads(file.read_text()) for file in files)
    failed = judge_of(tmp_path, truth, results)
    scored = read_scored(*files, proposals=False)
    boxes = scored.detections
    class_scores = measure_results(scored, "truth.json", "faster").reference.fixed.per_class
    for label in np.flatnonzero([score or 0 for score in class_scores.values()]):
        shifted = boxes.xywh.copy()
        shifted[boxes.labels == label, 0] += shifted[boxes.labels == label, 2] / 4
        assert failed(boxes.subset(boxes.labels != label)), label
        assert failed(replace(boxes, xywh=shifted)), label


def test_fixed_weights_may_not_lose_a_class_that_the_mean_hides():
    old = Scored(per_class={"common": 50, "weak": 2, "absent": None})
    new = Scored(per_class={"common": 49.99, "weak": 0, "absent": None})
    assert [check.part for check in judge.fixed_classes(old, new, band=0.1)] == ["class weak"]


@pytest.mark.parametrize("task", ["rpn", "faster"])
def test_results_with_nothing_to_lose_are_no_reference(task, command, tmp_path):
    nothing_found = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]
    write_files(tmp_path, scenes(), nothing_found)
    refused = command("gate record gate.json", RESULT_FILES, "--task", task)
    assert (refused.status, list(tmp_path.glob("gate.*"))) == (2, [])
    assert "nothing to lose" in refused.err


def test_a_model_with_nothing_to_lose_is_neither_recorded_nor_passed(command, launched, tmp_path):
    useless = "--set anchors.sizes=[0.01,0.01,0.01,0.01,0.01]"
    refused = command(RECORD, useless)
    assert (refused.status, list(tmp_path.glob("gate.*"))) == (2, [])
    assert "AR1000 is 0.00" in refused.err
    assert not any(spec.label.startswith("seed") for spec in launched)

    with pytest.MonkeyPatch.context() as as_in_earlier_releases:
        as_in_earlier_releases.setattr(judge, "refuse_useless", lambda _: None)
        assert command(RECORD, useless, "--seeds 0").status == 0
    assert command("gate check gate.json").status == 3


def test_recording_checking_and_refusing(command, launched, tmp_path):
    assert command(RECORD).status == 0
    stored = {file: file.read_bytes() for file in tmp_path.glob("gate.*")}
    checks = command("gate check gate.json --json").json["checks"]
    assert [(check["level"], check["verdict"]) for check in checks] == [
        ("fixed weights", "pass"),
        ("fixed weights", "pass"),
        ("short training", "pass"),
    ]

    launched.clear()
    for arguments, message in {
        RECORD: "add --overwrite",
        "gate check gate.json --set rpn.nms_iou=0.5": "rpn.nms_iou is 0.5 and was 0.7",
        "gate check gate.json --recipe 1x": "recipe is not the reference's",
        "gate check gate.json --set input.val_images=3": "data is not the reference's",
        "gate check gate.json --seeds 3": "holds 2 seeds",
        "gate check gate.json --against no-such-revision": "not a revision",
        "gate check missing.json": "Cannot read",
        "gate record other.json --weights gate.safetensors --task faster": "a Faster R-CNN",
    }.items():
        result = command(arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert launched == []
    assert {file: file.read_bytes() for file in stored} == stored
    (tmp_path / "gate.safetensors").write_bytes(b"other weights")
    assert "not the file that" in command("gate check gate.json").err


def test_given_weights_keep_their_recipe_and_a_named_one_is_not_ignored(command, tmp_path):
    trained = command("train --recipe 1x --profile smoke --row 1c --set rpn.nms_iou=0.6 --json")
    model = Path(trained.json["weights"])
    record = "gate record gate.json --overwrite --seeds 0 --json --set input.val_images=4 --weights"

    recipe = command(record, model).json["recipe"]
    assert (recipe["anchors"]["offset"], recipe["rpn"]["nms_iou"]) == (0, 0.6)
    assert command("gate check gate.json").status == 0
    assert command(record, model, "--recipe 1x").json["recipe"]["rpn"]["nms_iou"] == 0.7
    refused = command(record, model, "--recipe paper")
    assert refused.status == 2
    assert "anchors.offset is 0.5 and was 0" in refused.err

    write_dataset(tmp_path / "pets")
    other_classes = command(record, COMMITTED.with_suffix(".safetensors"), "--data pets")
    assert "the classes of pets are cat, dog" in other_classes.err


def test_tf32_is_off_and_a_change_of_environment_is_named_as_such(command, tmp_path):
    torch.backends.cudnn.allow_tf32 = True
    recorded = command(RECORD, "--seeds 0 --json").json
    assert recorded["environment"]["tf32"] == "off"
    file = tmp_path / "gate.json"
    file.write_text(file.read_text().replace('"off"', '"on"'))
    outcome = command("gate check gate.json --json").json
    assert outcome["explanation"][0].startswith("Code: the same")
    assert outcome["explanation"][2] == "Environment: changed; tf32 is off and was on."
    assert {check["level"] for check in outcome["checks"]} == {"fixed weights"}
    assert "holds 0 seeds" in command("gate check gate.json --level training").err


def test_an_undefined_score_never_passes(command, tmp_path):
    assert command(RECORD).status == 0
    recorded = (tmp_path / "gate.json").read_text()
    for scores in ({"AR1000": None}, {"AR1000": float("nan")}, {}):
        content = json.loads(recorded)
        for level, scored in {"fixed": content["fixed"], "training": content["seeds"][1]}.items():
            scored["rpn"] = {"AR100": scored["rpn"]["AR100"], **scores}
            write_json(tmp_path / "gate.json", content)
            assert command("gate check gate.json --level", level).status == 1


def test_weights_that_training_does_not_load_fail(command, monkeypatch):
    assert command(RECORD, "--seeds 0").status == 0
    monkeypatch.setattr(weights, "_from_imagenet", lambda *_: {})
    [failed] = failed_checks(command("gate check gate.json --json"))
    assert failed["part"] == "ImageNet weights"
    assert "Every check of this code would fail" in command(RECORD, "--overwrite").err


def test_a_failure_in_training_is_broken_down_on_the_first_seed(command, tmp_path):
    assert command(RECORD).status == 0
    content = json.loads((tmp_path / "gate.json").read_text())
    for seed in content["seeds"]:
        seed["rpn"]["AR1000"] += 10
    write_json(tmp_path / "gate.json", content)
    result = command("gate check gate.json")
    assert result.status == 1
    assert "This breakdown is of the first seed" in result.out


@pytest.mark.parametrize(("module", "place"), [(rpn, "trunk or the RPN"), (roi_head, "box head")])
def test_a_failure_says_where(module, place, command, monkeypatch, tmp_path):
    record = "gate record gate.json --seeds 0 --set input.val_images=16 --weights"
    assert command(record, COMMITTED.with_suffix(".safetensors")).status == 0
    decode = module.decode
    monkeypatch.setattr(module, "decode", lambda *arguments: decode(*arguments) + 1)
    assert command("gate check gate.json --out out").status == 1
    page = (tmp_path / "out/gate.md").read_text(encoding="utf-8")
    for words in (place, "Code: ", "Environment: ", "AP by size", "triangle", "moved-1.jpg"):
        assert words in page


def test_the_projects_own_check_fails_x_and_y_swapped_in_roi_align(command, monkeypatch):
    roi_align = sparse_pooling.roi_align
    monkeypatch.setattr(
        sparse_pooling, "roi_align", lambda *arguments: roi_align(*arguments).transpose(1, 2)
    )
    result = command("gate check --json")
    assert {check["part"] for check in failed_checks(result)} == {"with RoIAlign"}
    assert json.loads(result.out)["breakdown"]["verdict"] == "worse"


def test_the_projects_reference_of_format_1_is_still_checked_against(command):
    outcome = command(
        "gate check --level fixed --json", ROOT / "tests/stored/gate-1-faster/faster.json"
    )
    assert [check["verdict"] for check in outcome.json["checks"]] == ["pass"] * 5


def test_the_committed_reference_is_small():
    assert sum(file.stat().st_size for file in COMMITTED.parent.glob("faster.*")) < 2e6


def test_a_reference_of_the_baseline_watches_the_baselines_code():
    only_of_baseline = code_digests("mmdet").keys() - code_digests("repro").keys()
    assert "baselines/mmdetection/config.py" in only_of_baseline


@pytest.mark.slow
def test_against_a_revision_leaves_the_working_tree_alone(tmp_path):
    for folder in ("repro", "baselines", "configs"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    author = "-c user.name=test -c user.email=test@example.invalid"
    for arguments in ("init", "add .", f"{author} commit -m first"):
        subprocess.run(["git", *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    fault = STUDY["FAULTS"]["top-down path lost"]
    (tmp_path / "repro" / fault.file).write_text(STUDY["edited"](fault))

    check = [sys.executable, "-m", "repro", "gate", "check", COMMITTED, "--against=HEAD"]
    flags = ["--level=fixed", "--set=input.val_images=16"]
    result = subprocess.run([*check, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "in repro/model/fpn.py." in result.stdout
    assert reference.git("diff", "--name-only", folder=tmp_path) == "repro/model/fpn.py"


@pytest.mark.parametrize("name", [name for name, change in CHANGES.items() if change.file])
def test_the_study_still_fits_the_code(name):
    edited = STUDY["edited"](CHANGES[name])
    assert edited != (ROOT / "repro" / CHANGES[name].file).read_text()
    compile(edited, name, "exec")


def documented_catches():
    """For each planted fault, the cells of the gate and of `parity` in the manual's table."""
    manual = (ROOT / "docs/gate.md").read_text(encoding="utf-8")
    table = re.search(r"^\| Planted fault .*?\n\n", manual, re.DOTALL | re.MULTILINE)[0]
    rows = [line.strip("| ").split(" | ") for line in table.strip().splitlines()[2:]]
    return {name: (gate, parity) for name, gate, parity in rows}


def test_the_manual_lists_every_planted_fault():
    assert list(documented_catches()) == list(STUDY["FAULTS"])


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_the_study(name, record_property):
    found = STUDY["study"](CHANGES[name], with_parity=name in STUDY["FAULTS"])
    record_property("study", json.dumps({"name": name, **found}))
    if name in STUDY["HARMLESS"]:
        assert found["status"] == 0
        return
    gate, parity = documented_catches()[name]
    caught_at = found["level"] if found["status"] == 1 else "missed"
    assert caught_at == gate.partition(":")[0]
    assert (found["parity"] or "missed") == parity
