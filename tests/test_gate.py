import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import coco_file, write_json
from scipy import stats

from repro.data.coco import read_annotations, read_results
from repro.harness.gate import judge, reference
from repro.harness.gate.measure import measure_results
from repro.harness.gate.reference import code_digests
from repro.metrics.by_image import weighted_precision, weighted_recall
from repro.metrics.coco import Precision
from repro.metrics.recall import BestPairRecall
from repro.metrics.significance import paired_change
from repro.model import roi_head, rpn

ROOT = Path(__file__).parent.parent
COMMITTED = ROOT / "results/gate/faster.json"
STUDY = runpy.run_path(str(ROOT / "benchmarks/gate_study.py"))
RECORD = "gate record gate.json --profile smoke --task rpn --seeds 2"


def test_the_interval_is_scipys_paired_one():
    old, new = [50, 52, 49, 51, 50.5], [49.8, 52.3, 48.1, 50.6, 50.6]
    change = paired_change(old, new, margin=0.5)
    assert (change.low, change.high) == pytest.approx(
        stats.ttest_rel(new, old).confidence_interval()
    )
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
    assert noise > 0.5 or seeds < 5 or verdicts(drop=2).count("fail") > 390


def test_the_further_seeds_that_it_asks_for_usually_settle_it():
    change, rng = paired_change([0] * 5, [-1.5, -0.7, 0, 0.7, 1.5], 1), np.random.default_rng(0)
    seeds = 5 + change.more_seeds
    verdicts = [
        paired_change(np.zeros(seeds), rng.normal(0, 1.17, seeds), 1).verdict(1) for _ in range(300)
    ]
    assert (change.verdict(1), verdicts.count("pass") / 300) == (
        "inconclusive",
        pytest.approx(0.82, abs=0.08),
    )


def scene_files(folder, images=60, repeats=None, lost=0.0, jitter=0, without=None):
    """Annotations and noisy results, with each image `repeats` times."""
    truth, results = [], []
    for image in range(images):
        rng = np.random.default_rng(image)
        boxes = [(*rng.uniform(0, 150, 2), *rng.uniform(20, 50, 2), 1 + k % 2) for k in range(4)]
        noise, own = np.random.default_rng([image, jitter]), []
        for *box, label in [*boxes, *boxes[:2]]:
            found = {
                "category_id": label,
                "bbox": (box + noise.normal(0, 2, 4)).tolist(),
                "score": noise.random(),
            }
            own += [found] * (noise.random() >= lost and image != without)
        for _ in range(1 if repeats is None else repeats[image]):
            truth.append((200, 200, boxes))
            results += [one | {"image_id": len(truth)} for one in own]
    content = coco_file(truth)
    for one in content["annotations"]:
        one["iscrowd"] = int(one["bbox"][2] > 46)
    return write_json(folder / "truth.json", content), write_json(folder / "results.json", results)


@pytest.mark.parametrize("seed", range(4))
def test_weighting_images_gives_the_scores_of_repeating_them(seed, tmp_path):
    def read(repeats):
        truth, results = scene_files(tmp_path, 12, repeats)
        return (split := read_annotations(truth)), read_results(results, split)

    counts = np.random.default_rng(seed).integers(0, 4, (3, 12))
    counts[2, 1:], counts[2, 0] = 0, 2
    precisions = [Precision(*read(one)).scores()["AP"] for one in counts]
    recalls = [BestPairRecall(*read(one)).average(1000) for one in counts]
    assert weighted_precision(*read(None))(counts) == pytest.approx(precisions)
    assert weighted_recall(*read(None))(counts) == pytest.approx(recalls)


@pytest.mark.parametrize("task", ["rpn", "faster"])
@pytest.mark.parametrize(
    ("change", "status"), [({}, 0), ({"without": 7}, 3), ({"lost": 0.3}, 1), ({"lost": 1}, 1)]
)
def test_anyones_result_files(change, status, task, command, tmp_path):
    files = "--truth truth.json --results results.json"
    scene_files(tmp_path)
    assert command("gate record gate.json", files, "--task", task).status == 0
    scene_files(tmp_path, **change)
    result = command("gate check gate.json --json --out out", files)
    assert (result.status, json.loads(result.out)["verdict"]) == (
        status,
        {0: "pass", 1: "fail", 3: "inconclusive"}[status],
    )
    suite = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert (suite.get("failures"), suite.get("errors")) == (
        str(int(status == 1)),
        str(int(status == 3)),
    )
    assert (tmp_path / "out/moved-1.jpg").exists() == bool(status)
    scene_files(tmp_path, images=59)
    assert "data is not the reference's" in command("gate check gate.json", files).err


@pytest.mark.parametrize("task", ["rpn", "faster"])
def test_equally_good_result_files_seldom_fail(task, tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "_RESAMPLES", 200)
    measured = [
        measure_results(*scene_files(tmp_path, jitter=jitter), task) for jitter in range(60)
    ]
    verdicts = [
        judge.result_files(truth, old, new, 1).verdict
        for (old, truth), (new, _) in zip(measured[::2], measured[1::2], strict=True)
    ]
    assert verdicts.count("fail") <= 3  # 2.5% of 30 exceeds this once in 150 draws


def test_a_score_too_low_to_drop_is_no_pass(command, tmp_path):
    scene_files(tmp_path)
    write_json(
        tmp_path / "results.json",
        [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}],
    )
    for verb, status in (("record", 0), ("check", 3)):
        assert (
            command("gate", verb, "gate.json --truth truth.json --results results.json").status
            == status
        )


def test_recording_checking_and_refusing(command, launched, tmp_path):
    assert command(RECORD).status == 0
    stored = {file: file.read_bytes() for file in tmp_path.glob("gate.*")}
    launched.clear()
    checks = command("gate check gate.json --json").json["checks"]
    assert [(one["level"], one["verdict"]) for one in checks] == [("fixed weights", "pass")] * 2 + [
        ("short training", "pass")
    ]
    assert [job.action for job in launched] == ["predict", "train", "train"]

    for arguments, message in {
        RECORD: "add --overwrite",
        "gate check gate.json --set rpn.nms_iou=0.5": "rpn.nms_iou is 0.5 and was 0.7",
        "gate check gate.json --recipe 1x": "recipe is not the reference's",
        "gate check gate.json --set input.val_images=3": "data is not the reference's",
        "gate check gate.json --seeds 3": "holds 2 seeds",
        "gate check gate.json --against no-such-revision": "not a revision",
        "gate check missing.json": "Cannot read",
    }.items():
        result = command(arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert (len(launched), {file: file.read_bytes() for file in stored}) == (3, stored)
    (tmp_path / "gate.safetensors").write_bytes(b"other weights")
    assert "not the file that" in command("gate check gate.json").err


def test_tf32_is_off_and_a_change_of_environment_is_named_as_such(command, tmp_path):
    torch.backends.cudnn.allow_tf32 = True
    recorded = command(RECORD, "--seeds 0 --json").json
    assert recorded["environment"]["tf32"] == "off"
    write_json(
        tmp_path / "gate.json",
        json.loads((tmp_path / "gate.json").read_text().replace('"off"', '"on"')),
    )
    explanation = command("gate check gate.json --json").json["explanation"]
    assert explanation[0].startswith("Code: the same")
    assert explanation[2] == "Environment: changed; tf32 is off and was on."


def test_a_reference_without_seeds_checks_its_fixed_weights(command):
    assert command(RECORD, "--seeds 0").status == 0
    assert {one["level"] for one in command("gate check gate.json --json").json["checks"]} == {
        "fixed weights"
    }
    assert "holds 0 seeds" in command("gate check gate.json --level training").err


@pytest.mark.parametrize("score", [None, float("nan"), "missing"])
def test_an_undefined_score_never_passes(score, command, tmp_path):
    command(RECORD)
    content = json.loads((tmp_path / "gate.json").read_text())
    for level, scored in {"fixed": content["fixed"], "training": content["seeds"][1]}.items():
        scored["rpn"].pop("AR1000") if score == "missing" else scored["rpn"].update(AR1000=score)
        write_json(tmp_path / "gate.json", content)
        assert command("gate check gate.json --level", level).status == 1


@pytest.mark.parametrize(("module", "place"), [(rpn, "trunk or the RPN"), (roi_head, "box head")])
def test_a_failure_says_where(module, place, command, monkeypatch, tmp_path):
    decode = module.decode
    monkeypatch.setattr(module, "decode", lambda *arguments: decode(*arguments) + 1)
    result = command("gate check", COMMITTED, "--out out")
    page = (tmp_path / "out/gate.md").read_text()
    assert result.status == 1
    assert all(
        words in page
        for words in (place, "Code: ", "Environment: ", "APs", "triangle", "moved-1.jpg")
    )


def test_the_committed_reference_is_small():
    assert reference.load(COMMITTED).weights.stat().st_size < 1e6


@pytest.mark.parametrize(
    "name", [name for name, one in (STUDY["FAULTS"] | STUDY["HARMLESS"]).items() if one.file]
)
def test_the_study_still_fits_the_code(name):
    compile(STUDY["edited"]((STUDY["FAULTS"] | STUDY["HARMLESS"])[name]), name, "exec")


@pytest.mark.slow
def test_the_study():
    faults = [STUDY["study"](change, with_parity=True) for change in STUDY["FAULTS"].values()]
    assert all(one["status"] == 1 or one["parity"] for one in faults)
    assert sum(one["status"] == 1 for one in faults) >= 8
    harmless = [
        STUDY["study"](change, with_parity=False)["status"] for change in STUDY["HARMLESS"].values()
    ]
    assert (harmless.count(1), harmless.count(0) >= 9) == (0, True)


def test_against_a_revision_leaves_the_working_tree_alone(tmp_path):
    for folder in ("repro", "baselines", "configs"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for arguments in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.invalid commit -m first",
    ):
        subprocess.run(["git", *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    fault = STUDY["FAULTS"]["top-down path lost"]
    (tmp_path / "repro" / fault.file).write_text(STUDY["edited"](fault))

    command = [
        sys.executable,
        "-m",
        "repro",
        "gate",
        "check",
        COMMITTED,
        "--against=HEAD",
        "--level=fixed",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "in repro/model/fpn.py." in result.stdout) == (1, True), (
        result.stderr
    )
    assert reference.git("diff", "--name-only", folder=tmp_path) == "repro/model/fpn.py"


def test_only_the_best_100_of_a_class_count_in_a_resample(tmp_path):
    truth = read_annotations(
        write_json(tmp_path / "a.json", coco_file([(200, 200, [(0, 0, 9, 9), (50, 50, 9, 9)])]))
    )
    boxes = [[100, 100, 9, 9]] * 99 + [[0, 0, 9, 9], [50, 50, 9, 9]]
    results = [
        {"image_id": 1, "category_id": 1, "bbox": box, "score": -rank}
        for rank, box in enumerate(boxes)
    ]
    found = read_results(write_json(tmp_path / "b.json", results), truth)
    assert weighted_precision(truth, found)(np.array([[1]])) == pytest.approx([51 / 101])


def test_a_reference_of_the_baseline_watches_the_baselines_code():
    assert (
        "baselines/mmdetection/config.py"
        in code_digests("mmdet").keys() - code_digests("repro").keys()
    )
