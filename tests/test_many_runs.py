"""--jobs, --dry-run and status, and what a cluster's machines may lack."""

import errno
import fcntl
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import recipe_of, stop_after

from repro.errors import InputError
from repro.files import lock_on
from repro.runs import environment, executor, launcher, locks, slot
from repro.runs.outcome import Outcome
from repro.runs.planner import Planner
from repro.runs.side_by_side import run_side_by_side
from repro.settings.request import Request

REAL_LAUNCH = launcher.launch  # the `command` fixture replaces it
STAGED = "reproduce detection --profile smoke --rows 2c --impl repro --out out --json"


def states(runs):
    return {(run["row"], run["action"]): run["state"] for run in runs}


def test_runs_overlap_but_never_with_one_that_they_need():
    first, other = (SimpleNamespace(folder=name, needs=()) for name in ("first", "other"))
    second = SimpleNamespace(folder="second", needs=(first,))
    all_three_slots, both_started, ended = [slot.Slot() for _ in "abc"], threading.Barrier(2), []

    def do(spec, _):
        if spec is second:
            assert first in ended
        else:
            both_started.wait(timeout=30)
        ended.append(spec)

    run_side_by_side([first, second, other], all_three_slots, do, lambda _: None)
    assert len(ended) == 3


def test_gpus_are_shared_out(monkeypatch):
    monkeypatch.setattr(environment, "_gpu_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [share.gpus for share in slot.share_out(2, "cuda", 2)] == [["4", "5"], ["6", "7"]]
    with pytest.raises(InputError, match="too few GPUs"):
        slot.share_out(3, "cuda", 2)


@pytest.mark.slow
def test_two_jobs_give_the_losses_and_scores_of_one(command, no_plots, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(launcher, "launch", REAL_LAUNCH)
    monkeypatch.setattr(executor, "share_out", slot.share_out)
    results = []
    for jobs in (1, 2):
        runs = command(STAGED.replace("out out", f"out {jobs}"), f"--seeds 2 --jobs {jobs}").json
        for run in runs:
            lines = Path(run.pop("run"), "log.jsonl").read_text().splitlines()
            run["losses"] = [json.loads(line)["losses"] for line in lines]
        results.append(runs)
    assert results[0] == results[1]


def test_dry_run_and_status_follow_a_table(command, launched, no_plots, monkeypatch):
    planned = command(STAGED, "--dry-run").json
    assert ([run["state"] for run in planned], launched) == (["to do"] * 3, [])
    assert planned[0]["epochs"] == 3 * 2 / 16
    assert command("status out").status == 2

    with monkeypatch.context() as patch:
        stop_after(1, patch)
        assert command(STAGED).status == 130
    stopped = command("status out --json").json
    assert states(stopped) == {
        ("1c", "train"): "stopped",
        ("1c", "propose"): "not started",
        ("2c", "train"): "not started",
    }
    with lock_on(Path(planned[0]["run"], locks.COMMAND_LOCK)):
        assert states(command("status out --json").json)["1c", "train"] == "running"
    assert command(STAGED, "--dry-run").json[0]["step"] == 2

    [result] = command(STAGED).json
    finished = command("status out --json").json
    assert set(states(finished).values()) == {"finished"}
    assert finished[-1]["scores"]["AP"] == result["AP"]
    written = sum(file.stat().st_size for file in Path("out/runs").glob("*/*"))
    assert written == pytest.approx(sum(run["bytes"] for run in planned), rel=0.3)


def test_a_failed_run_costs_only_those_that_need_it(command, launched, no_plots, monkeypatch):
    launch = launcher.launch

    def fail_seed_0(specs, slot):
        return launch(specs, slot) if specs[0].seed else [Outcome(error="planted", exit_status=1)]

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "launch", fail_seed_0)
        assert command(STAGED, "--seeds 2").status == 1
    assert "planted" in command("status out").out
    assert command(STAGED, "--seeds 2").status == 0
    assert [spec.seed for spec in launched] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("recipe", "changes", "published"),
    [("1x", [], 0.134 + 0.119), ("paper", [], 0.134), ("1x", ["anchors.ratios=[1]"], None)],
)
def test_a_full_run_stands_beside_the_published_loss(recipe, changes, published, command, tmp_path):
    spec = Planner(Request(profile="smoke", out=tmp_path), ["1c"]).row_spec("1c", "repro", 0)
    full = recipe_of("1c", *changes, profile="full", recipe=recipe)
    launcher.store_spec(spec.but(recipe=full, classes=("thing",) * 80))
    entry = {"step": 220, "seconds": 0.5, "losses": {"rpn_class": 0.25, "rpn_box": 0.25}}
    (spec.folder / "log.jsonl").write_text(json.dumps(entry) + "\n")
    [run] = command("status . --json").json
    assert run["images_per_s"] == 32
    assert (run["loss"] and run["loss"]["published"]) == pytest.approx(published)
    assert (tmp_path / "losses-beside-published.png").exists() == bool(published)


@pytest.mark.parametrize("answer", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_with_no_flock(answer, monkeypatch, tmp_path):
    def flock(*_):
        raise OSError(answer, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    with lock_on(tmp_path / "lock"):
        assert locks.is_held(tmp_path / "lock")
    assert not locks.is_held(tmp_path / "lock")


def test_with_no_compiler_auto_is_eager_and_on_is_refused(command, launched, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setattr(Planner, "compiles", lambda *_: True)
    assert "is not compiled" in command("train --profile smoke --row 1c").err
    with pytest.raises(InputError, match="--compile off"):
        REAL_LAUNCH([launched[0].but(compiled=True)])


def test_a_card_that_pytorch_has_no_kernels_for(monkeypatch):
    monkeypatch.setattr(environment, "_gpu_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "old card")
    for card in [(8, 6), (9, 0), (13, 0)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, card=card: card)
        assert environment.choose_device("auto") == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(InputError, match="no kernels for the old card"):
        environment.choose_device("auto")
