"""Files written by released versions. They are never regenerated: a change of format needs a migration."""

import json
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
