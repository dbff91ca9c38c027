"""What the throughput harness runs and reports. How fast anything is belongs to the benchmarks."""

import json
from itertools import repeat

import psutil
import pytest
import torch
from helpers import share_alike

from baselines.mmdetection.build_operators import library_file
from repro.backend.checkpoint import load_model
from repro.backend.step_log import Clock
from repro.data.split import Detections
from repro.errors import RunError
from repro.runs import launcher
from repro.runs.outcome import Outcome
from repro.runs.planner import Planner
from repro.runs.scratch import scratch_folder
from repro.settings.request import Request

BUILT = library_file()  # before the tests get a cache of their own
SMOKE = "throughput --profile smoke --shape 64x96 --steps 1 --json --out out"


def test_implementations_take_turns(command, launched, tmp_path):
    speeds = command(SMOKE, "--repeats 2").json
    assert [(speed["impl"], speed["precision"]) for speed in speeds] == [
        (impl, "fp32") for impl in ("repro", "mmdet-stock", "mmdet-tuned")
    ]
    assert [(spec.impl, spec.variant) for spec in launched] == [
        ("repro", "tuned"),
        ("mmdet", "stock"),
        ("mmdet", "tuned"),
    ] * 2
    assert all(0 < speed["images_per_s"] < speed["model_only_images_per_s"] for speed in speeds)
    assert speeds[1]["flops_per_image"] == speeds[2]["flops_per_image"] > 1e6
    assert "projected to 8" in next(tmp_path.glob("out/*.md")).read_text()
    # The report lists these sentences together, so each must say what was timed.
    assert (
        "ResNet-18 at short side 64"
        in json.loads(next(tmp_path.glob("out/*.finding.json")).read_text())["answer"]
    )


NOTING = """
from repro import api

class Noting(api.Ours):
    def train(self, source, start, step_log):
        step_log.watchers.insert(0, self.note)
        super().train(source, start, step_log)

    def note(self, done, _):
        with open({file!r}, "a") as file:
            print(type(self).__name__, done, file=file)

class Failing(Noting):
    def note(self, done, _):
        super().note(done, _)
        assert done < 3, "planted"
"""


def test_interleaved_by_steps_one_works_at_a_time_and_a_failure_ends_all(command, tmp_path):
    notes = tmp_path / "notes.txt"
    (tmp_path / "noting.py").write_text(NOTING.format(file=str(notes)))
    children = psutil.Process().children()
    result = command(SMOKE, "--interleave steps --impl noting.py:Noting,noting.py:Failing")
    assert (result.status, "planted" in result.err) == (2, True)
    turns = [f"{name} {step}" for step in (1, 2, 3) for name in ("Noting", "Failing")]
    assert notes.read_text().splitlines() == turns
    assert psutil.Process().children() == children


def test_several_ranks_are_not_interleaved_by_steps(command):
    result = command(SMOKE, "--interleave steps --nproc 2")
    assert (result.status, "one rank" in result.err) == (2, True)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--task fast", marks=pytest.mark.slow),
        "--task faster --objects 50",
        pytest.param("--task rpn --inference", marks=pytest.mark.slow),
        "--task fast --inference --interleave steps",
    ],
)
def test_every_task_and_mode(flags, command):
    speeds = command(SMOKE, "--repeats 1 --impl repro,mmdet-tuned", flags).json
    assert all(speed["images_per_s"] > 0 and speed["peak_memory_bytes"] > 1e8 for speed in speeds)
    assert all(speed["flops_per_image"] > 1e6 for speed in speeds)


@pytest.mark.parametrize("mode", ["", "--inference"])
def test_torchvision_joins_where_it_applies(mode, command):
    usual = "--set backbone.width=64 --set pyramid.channels=256 --set roi.fc_width=1024"
    assert (
        command(
            SMOKE, "--repeats 1 --task faster --impl torchvision --recipe 1x", usual, mode
        ).json[0]["images_per_s"]
        > 0
    )
    assert "--recipe 1x" in command(SMOKE, "--task faster --impl torchvision", usual).err


def make_up_timings(monkeypatch, seconds, peaks):
    """Nothing runs: each step takes `seconds` for 50 FLOP. Returns the list of specs."""
    specs, peaks = [], iter(peaks)

    def launch(launches):
        [spec] = launches
        folder = spec.folder
        specs.append(spec)
        folder.mkdir()
        line = json.dumps({"seconds": seconds, "loading": 0}) + "\n"
        (folder / "log.jsonl").write_text(line * spec.recipe.train.steps)
        measured = {"peak_memory_bytes": 1, "flops_per_step": 50, "peak_flops_per_s": next(peaks)}
        return [Outcome(environment={"hardware": "made up"}, measured=measured)]

    monkeypatch.setattr(launcher, "launch", launch)
    return specs


def test_a_disturbed_probe_of_the_peak_inflates_no_share(command, monkeypatch):
    make_up_timings(monkeypatch, seconds=1, peaks=[100, 20])
    speeds = command(SMOKE, "--repeats 1 --impl repro,mmdet-tuned").json
    assert [speed["share_of_peak"] for speed in speeds] == [0.5, 0.5]


def test_the_clock_tells_loading_from_the_rest(monkeypatch):
    now = [0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def slow_loader():
        for _ in range(3):
            now[0] += 2
            yield

    clock = Clock()
    for _ in clock.loading(slow_loader()):
        now[0] += 5
    assert clock.read() == {"seconds": 21, "loading": 6}


@pytest.mark.parametrize(
    ("flags", "seconds", "status", "words"),
    [
        ("--nproc 8", 0.71, 0, ["7.9 h", "no longer"]),
        ("--nproc 8", 0.73, 1, ["8.1 h", "LONGER"]),
        ("--nproc 8 --task fast", 0.46, 1, ["10.2 h", "LONGER"]),
        ("--nproc 2", 0.73, 0, ["32.4 h", "projected to 8", "8.1 h", "no verdict"]),
    ],
)
def test_hours_and_verdict_from_made_up_gpus(
    flags, seconds, status, words, command, monkeypatch, tmp_path
):
    specs = make_up_timings(monkeypatch, seconds, peaks=repeat(100))
    monkeypatch.setattr("repro.runs.planner.choose_device", lambda *_: "cuda")
    result = command(
        "throughput --impl repro --repeats 1 --set backbone.weights=random --out out", flags
    )
    assert (result.status, [word for word in words if word not in result.out]) == (status, [])
    assert [(spec.nproc, spec.recipe.train.batch) for spec in specs][1:] == [
        (1, 2),
        (2, 4),
        (4, 8),
    ][: len(specs) - 1]
    assert all(spec.compiled for spec in specs)
    assert len(list(tmp_path.glob("out/*-scaling.p*"))) == 2


@pytest.mark.mmcv_ops
def test_mmcvs_own_operators_give_the_default_baselines_results(monkeypatch, tmp_path):
    monkeypatch.setenv("FPN_REPRO_CACHE", str(BUILT.parent.parent))
    planner = Planner(
        Request(recipe="1x", profile="smoke", overrides=["roi.score_floor=0"], out=tmp_path),
        ["joint"],
    )
    for variant, operators in {"tuned": "torchvision", "compiled-ops": "compiled mmcv"}.items():
        recipe = planner.catalog.recipe("joint")
        [outcome] = launcher.launch(
            [planner.spec("mmdet", "train", recipe, tmp_path / variant, variant=variant)]
        )
        assert (outcome.error, outcome.environment["operators"]) == (None, operators)
        found, val = Detections.load(tmp_path / variant / "predictions.npz"), planner.dataset.val
        (tmp_path / f"{variant}.json").write_text(
            json.dumps(found.as_coco(val.image_ids, val.class_ids))
        )

    weights = [
        load_model(tmp_path / variant / "weights.safetensors")[1].weights
        for variant in ("tuned", "compiled-ops")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
    assert share_alike(tmp_path / "tuned.json", tmp_path / "compiled-ops.json") > 0.99


def test_the_log_that_a_failure_points_to_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def fail():
        with scratch_folder("test") as scratch:
            for name in ("worker.log", "weights.safetensors"):
                (scratch / name).write_text("content")
            raise RunError

    with pytest.raises(RunError):
        fail()
    assert [file.name for file in tmp_path.glob("*/*")] == ["worker.log"]
