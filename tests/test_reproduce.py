"""The reproduce command: what it runs, reuses, writes and refuses."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import pretend_the_code_was_edited, stop_after, write_dataset

from repro.backend.checkpoint import load_model
from repro.runs import planner
from repro.runs.implementations import IMPLEMENTATIONS
from repro.runs.record import read_log, read_record

SMOKE = "reproduce rpn --profile smoke --out out"


def only_run(tmp_path, pattern="*"):
    [folder] = tmp_path.glob(f"out/runs/{pattern}")
    return folder


def test_table_1_in_real_processes_from_a_folder_with_an_awkward_name(tmp_path):
    data = write_dataset(tmp_path / "it's {{ $a }} & 猫_1")
    command = [
        sys.executable,
        "-m",
        "repro",
        *SMOKE.split(),
        "--rows",
        "b,c",
        "--json",
        "--data",
        data.name,
    ]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    runs = json.loads(finished.stdout)
    assert [(run["table"], run["row"], run["impl"], run["seed"]) for run in runs] == [
        (1, row, impl, 0) for row in "cb" for impl in ("repro", "mmdet")
    ]
    assert all(0 <= run["AR100"] <= run["AR1000"] <= 100 and run["AR1000l"] is None for run in runs)
    assert runs[0]["AR1000"] > 0
    assert all(
        word in finished.stderr for word in ("Profile smoke", "on two CPU cores", "--profile full")
    )
    recalls = "recall-by-iou", "recall-by-count", "recall-by-size"
    plots = {
        f"table1-{name}.{kind}"
        for name in ("scores", "losses", "curves", "levels", *recalls)
        for kind in ("png", "pdf")
    }
    assert {file.name for file in tmp_path.glob("out/*.*")} == {
        "table1.md",
        "table1.csv",
        "table1-claims.csv",
        "table1.tex",
        "report.html",
    } | plots
    assert r"it's \{\{ \$a \}\} \& 猫\_1" in (tmp_path / "out/table1.tex").read_text(
        encoding="utf-8"
    )
    lines = list(
        csv.DictReader((tmp_path / "out/table1.csv").read_text(encoding="utf-8").splitlines())
    )
    assert [(line["kind"], line["AR1000"]) for line in lines[:2]] == [
        ("published", "48.3"),
        ("not run", ""),
    ]
    assert float(lines[7]["AR1000"]) == pytest.approx(runs[0]["AR1000"], abs=1e-3)
    config = json.loads((only_run(tmp_path, "1c-mmdet-*") / "mmdetection/config.json").read_text())
    assert config["model"]["neck"]["type"] == "FPN"


def test_finished_runs_are_reused_and_tables_gather_earlier_rows(
    command, launched, no_plots, tmp_path
):
    first = command(SMOKE, "--impl repro --json").json
    assert [run["row"] for run in first] == list("cabdef")
    assert {run["data"] for run in first} == {"generated scenes"}

    assert command(SMOKE, "--impl repro --json").json == first
    table = command(SMOKE, "--impl repro --rows a --set roi.samples=3").out
    assert (len(launched), table.count("not run")) == (6, 0)
    assert all(f"{run['AR1000']:.1f}" in table for run in first)
    assert "on generated scenes" in table
    command(SMOKE, "--impl repro --rows a --set train.rate=0.001")
    assert len(launched) == 7


def test_runs_of_other_code_share_no_table_unless_asked(
    command, launched, no_plots, monkeypatch, tmp_path
):
    command(SMOKE, "--impl repro --rows c")
    old = only_run(tmp_path).name
    pretend_the_code_was_edited(monkeypatch)

    shown = command(SMOKE, "--impl repro --rows a").out
    assert ("(c) FPN" in shown, "1 runs of other code" in shown) == (False, True)
    assert command(SMOKE, "--impl repro --rows a --resume", old).status == 2
    shown = command(SMOKE, "--impl repro --rows c --resume", old).out
    assert ("(a) baseline" in shown, "taken by --resume" in shown, len(launched)) == (True, True, 2)
    assert f"--resume {old}" in command(SMOKE, "--impl repro --rows c").err
    assert len(launched) == 3


def test_a_changed_scorer_scores_again_without_training(
    command, launched, no_plots, monkeypatch, tmp_path
):
    scores = command(SMOKE, "--impl repro --rows c --json").json
    folder = only_run(tmp_path)
    record = json.loads((folder / "record.json").read_text())
    record["summary"] |= {"scorer": "older", "scores": {}}
    (folder / "record.json").write_text(json.dumps(record))
    command(SMOKE, "--impl repro --rows a")  # whose table shows row c too
    assert read_record(folder).summary.scores["AR1000"] == scores[0]["AR1000"]
    assert (command(SMOKE, "--impl repro --rows c --json").json, len(launched)) == (scores, 2)


@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    impl, command, no_plots, tmp_path
):
    result = command(
        SMOKE,
        "--rows c --set train.rate=1000 --set train.steps=30 --checkpoint-seconds 0 --impl",
        impl,
    )

    folder = only_run(tmp_path)
    good_steps = len(read_log(folder))
    assert result.status == 1
    assert f"not finite at step {good_steps + 1} (rpn_" in result.err
    assert read_record(folder).status == "failed"
    assert "failed" in result.out
    state = load_model(folder / "checkpoint.safetensors")[1]
    assert 1 <= state.step <= good_steps
    assert all(values.isfinite().all() for values in state.weights.values())


@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_an_interrupted_run_resumes_to_the_very_same_weights(impl, command, monkeypatch):
    train = f"train --profile smoke --impl {impl} --set train.steps=6 --set train.batch=4"
    train += " --set train.warmup_steps=5"
    undisturbed = command(train, "--json --out a").json
    stop_after(2, monkeypatch)
    assert command(train, "--out b").status == 130
    resumed = command(train, "--json --out b").json

    weights = [load_model(run["weights"])[1].weights for run in (undisturbed, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_missing_baseline_says_how_to_get_it(command, launched, monkeypatch):
    monkeypatch.setitem(
        IMPLEMENTATIONS, "mmdet", replace(IMPLEMENTATIONS["mmdet"], requires=("no_such_module",))
    )
    result = command(SMOKE)
    assert (result.status, launched) == (2, [])
    assert 'pip install ".[mmdet]"' in result.err


@pytest.mark.parametrize("row", ["1c", pytest.param("2a", marks=pytest.mark.slow), "joint"])
@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_bf16_starts_from_nearly_the_same_loss(impl, row, command, tmp_path):
    losses = []
    for precision in ("fp32", "bf16"):
        trained = command(
            f"train --profile smoke --json --row {row} --impl {impl} --precision {precision}"
        ).json
        losses.append(sum(read_log((tmp_path / trained["weights"]).parent)[0]["losses"].values()))
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.1)


def test_detection_rows_share_the_runs_that_they_depend_on(command, launched, no_plots, tmp_path):
    runs = command("reproduce detection --profile smoke --out out --json").json

    rows = [(2, row) for row in "cabdef"] + [(3, row) for row in "abc"] + [(5, "a"), (5, "b")]
    assert [(run["table"], run["row"]) for run in runs[::2]] == rows
    assert (
        len(
            {
                run["run"]
                for run in runs
                if (run["table"], run["row"]) in [(2, "c"), (3, "c"), (5, "a")]
            }
        )
        == 2
    )
    ours = [spec for spec in launched if spec.impl == "repro"]
    assert len(ours) == len(launched) / 2 == 4 + 4 + 9  # RPNs, their proposals, detectors
    assert len({spec.proposals for spec in ours if spec.recipe.task == "fast"}) == 4
    assert "ResNet-101" not in (tmp_path / "out/table5.md").read_text()
    assert "not run" in (tmp_path / "out/table5.csv").read_text()

    for impl in ("repro", "mmdet"):
        unshared, rpn, shared = (
            load_model(only_run(tmp_path, f"{row}-{impl}-*") / "weights.safetensors")[1].weights
            for row in ("2c", "5b-rpn", "5b")
        )
        for name, values in unshared.items():
            if name.startswith(("backbone", "pyramid")):
                assert torch.equal(values, rpn[name])
                assert torch.equal(values, shared[name])
        assert not torch.equal(unshared["roi_head.fc1.weight"], shared["roi_head.fc1.weight"])


@pytest.mark.slow
def test_resnet_101_rows_run_when_named(command, launched, no_plots):
    runs = command("reproduce detection --profile smoke --rows 5c,5d --json").json
    assert [run["row"] for run in runs] == ["c", "c", "d", "d"]
    assert {spec.recipe.backbone.depth for spec in launched} == {101}


def test_ablations_that_mmdetection_lacks_are_marked_ours_only(command, launched, no_plots):
    assert "ours only" in command(SMOKE, "--rows head-per-level,p2-p5").out
    assert [spec.impl for spec in launched] == ["repro", "repro", "mmdet"]
    assert "ours only" in command("reproduce detection --profile smoke --rows image-relative").out


def test_a_shortfall_on_the_real_thing_exits_1(command, no_plots, monkeypatch):
    place = planner.Place
    monkeypatch.setattr(planner, "Place", lambda **fields: place(**fields | {"comparable": True}))
    result = command(SMOKE, "--impl repro --rows c")
    assert result.status == 1
    assert "NOT REPRODUCED" in result.out
