"""Files written by released versions. They are never regenerated: a format needs a migration."""

import json
import shutil
from pathlib import Path

import pytest

from repro.backend.checkpoint import load_model
from repro.data.split import Detections, Split
from repro.errors import InputError
from repro.harness.predict import Predictor
from repro.metrics.summary import summarise
from repro.report.finding import read_finding
from repro.runs.record import read_log, read_record

RUN = Path(__file__).parent / "stored" / "format-1"


def test_a_run_of_format_1_opens_whole():
    record, found = read_record(RUN), Detections.load(RUN / "predictions.npz")
    assert (record.status, record.row, record.places[0].setup.data) == ("finished", "1c", "data")
    assert [entry["step"] for entry in read_log(RUN)] == [1, 2, 3]
    scores = summarise(Split.load(RUN / "val.npz"), found, proposals=True).scores
    assert scores == pytest.approx(record.summary.scores)
    assert scores["AR1000"] > 0


def test_a_model_of_format_1_gives_the_boxes_that_it_gave():
    stored = Detections.load(RUN / "predictions.npz")
    found = Predictor(RUN / "weights.safetensors", device="cpu")(RUN / "1.png")
    assert load_model(RUN / "weights.safetensors")[0].classes == ["cat", "dog"]
    assert found.scores[:10] == pytest.approx(stored.scores[:10], abs=1e-6)
    assert abs(found.boxes[:10, :2] - stored.xywh[0, :2]).max(axis=1).min() < 0.01


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "record.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="newer fpn-repro"):
        read_record(tmp_path)


def test_a_gate_reference_of_format_1_is_still_checked_against(command):
    checks = command(
        "gate check --json --band 100 --margin 5", RUN.parent / "gate-1/gate.json"
    ).json["checks"]
    assert [check["level"] for check in checks] == [
        "fixed weights",
        "fixed weights",
        "short training",
    ]


def test_a_finding_of_format_1_opens_whole():
    file = RUN.parent / "format-1.finding.json"
    assert read_finding(file).model_dump(mode="json") == json.loads(file.read_text())


def test_a_reference_of_format_1_still_knows_the_users_data(command, tmp_path):
    """It has another kind of fingerprint, and its model's task has another name."""
    shutil.copytree(RUN.parent / "gate-1-own-data", tmp_path, dirs_exist_ok=True)
    assert command("gate check gate.json --json").json["verdict"] == "pass"
    assert load_model(tmp_path / "gate.safetensors")[0].recipe.task == "faster"
    shutil.copy(tmp_path / "data/train2017/1.png", tmp_path / "data/train2017/2.png")
    assert "data is not the reference's" in command("gate check gate.json").err
