"""What only real processes show: signals, locks and imports."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers import coco_file, write_json

from repro.backend.checkpoint import load_model
from repro.backend.device import Device
from repro.runs.launcher import launch
from repro.runs.planner import Planner
from repro.runs.record import read_log
from repro.runs.slot import Slot
from repro.settings.request import Request

TRAIN = "-m repro train --profile smoke --row 1b --out . --json --set train.steps=300"


def start(folder):
    # A background command ignores Ctrl-C, and its children inherit that unless it is handled.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, *TRAIN.split()]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_saves_the_step_and_two_commands_then_finish_one_run(stop, tmp_path):
    first = start(tmp_path)
    while not any(map(read_log, tmp_path.glob("runs/*"))):
        assert first.poll() is None, first.communicate()[1]
        time.sleep(0.01)
    first.send_signal(stop)
    message = first.communicate()[1]

    [folder] = tmp_path.glob("runs/*")
    done = read_log(folder)
    assert (first.returncode, "Traceback" in message) == (130, False)
    assert load_model(folder / "checkpoint.safetensors")[1].step == len(done) < 300

    results = [
        json.loads(process.communicate()[0]) for process in [start(tmp_path), start(tmp_path)]
    ]
    assert results[0] == results[1]
    assert read_log(folder)[: len(done)] == done
    assert [entry["step"] for entry in read_log(folder)] == list(range(1, 301))


@pytest.mark.parametrize(
    ("arguments", "needed", "heavy"),
    [
        ("--help", "typer", {"torch", "numpy", "pydantic"}),
        ("score a.json b.json", "hotcoco", {"torch", "matplotlib"}),
        ("anchors compare --annotations a.json --no-plots", "numpy", {"torch", "matplotlib"}),
        ("report old", "matplotlib", {"torch"}),
    ],
)
def test_quick_commands_import_nothing_heavy(arguments, needed, heavy, tmp_path):
    write_json(tmp_path / "a.json", coco_file([(9, 9, [(1, 1, 5, 5)])]))
    write_json(tmp_path / "b.json", [])
    shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "old")
    command = [sys.executable, "-X", "importtime", "-m", "repro", *arguments.split()]
    lines = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert (needed in imported, heavy & imported) == (True, set())


def test_one_worker_does_run_after_run_as_new_ones_would_and_is_replaced_if_it_fails(tmp_path):
    planner = Planner(Request(profile="smoke", out=tmp_path), ["joint"])
    ours, theirs = (planner.row_spec("joint", impl, 0) for impl in ("repro", "mmdet"))
    broken = ours.but(start_from=tmp_path / "missing")
    workers, errors = [], []
    with closing(Slot()) as slot:
        for number, spec in enumerate([ours, theirs, ours, broken, theirs]):
            [outcome] = launch([spec.but(folder=tmp_path / str(number))], slot)
            errors.append(bool(outcome.error))
            children = psutil.Process().children()
            workers.append([c.pid for c in children if "repro.runs.worker" in c.cmdline()])

    assert errors == [False, False, False, True, False]
    assert workers[0] == workers[1] == workers[2] != workers[4] != workers[3] == []
    assert not psutil.pid_exists(*workers[4])
    for first_run, later_run in ("02", "41"):
        weights = [
            load_model(tmp_path / name / "weights.safetensors")[1].weights
            for name in (first_run, later_run)
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["predict", "evaluate"])
def test_the_error_is_the_last_thing_said(name, tmp_path):
    """Triton reports hundreds of leaks at exit if the collector was frozen."""
    weights = Path(__file__).parent / "stored/format-1/weights.safetensors"
    missing = "nowhere" if name == "predict" else "--data=nowhere"
    command = [sys.executable, "-m", "repro", name, weights, missing]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "nowhere" in result.stderr.splitlines()[-1]) == (2, True)


@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_loader_processes_give_the_run_that_no_loader_process_gives(impl, command, monkeypatch):
    train = f"train --profile smoke --row 2c --json --impl {impl}"
    alone = command(train, "--out alone").json
    monkeypatch.setattr(Device, "loader_workers", 2)
    multiprocessing.set_start_method("forkserver", force=True)  # MMEngine has set another
    with_workers = command(train, "--out workers").json
    weights = [load_model(run["weights"])[1].weights for run in (alone, with_workers)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


WITH_LOADER_PROCESSES = """
import sys

if "repro.runs.worker" in sys.orig_argv:
    from repro.backend.device import Device

    Device.loader_workers = 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_sigterm_to_every_process_leaves_a_checkpoint_that_resumes_exactly(
    impl, command, monkeypatch, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(WITH_LOADER_PROCESSES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    train = f"train --profile smoke --row 1b --json --set train.steps=80 --impl {impl}"
    process = subprocess.Popen([sys.executable, "-m", "repro", *train.split(), "--out", "stopped"])
    while not any(map(read_log, tmp_path.glob("stopped/runs/*"))):
        assert process.poll() is None
        time.sleep(0.01)
    worker, *helpers = psutil.Process(process.pid).children(recursive=True)

    # The others go first, and the worker must then outlast all that was loaded ahead.
    [folder] = tmp_path.glob("stopped/runs/*")
    assert helpers
    for helper in helpers:
        with suppress(psutil.NoSuchProcess):
            helper.terminate()
    signalled_at = len(read_log(folder))
    while len(read_log(folder)) < signalled_at + 5:
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(worker.pid, signal.SIGTERM)
    process.terminate()

    assert process.wait(timeout=60) == 130
    assert load_model(folder / "checkpoint.safetensors")[1].step == len(read_log(folder)) < 80
    runs = [command(train, "--out", out).json for out in ("stopped", "undisturbed")]
    weights = [load_model(run["weights"])[1].weights for run in runs]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert psutil.wait_procs([worker, *helpers], timeout=10)[1] == []
