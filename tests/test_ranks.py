"""Runs on several ranks and machines, and runs that are killed."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import write_split
from safetensors import SafetensorError

from repro.backend import checkpoint
from repro.backend.checkpoint import load_model
from repro.data.plan import Plan
from repro.data.split import Detections
from repro.runs.launcher import run_all
from repro.runs.planner import Planner
from repro.runs.record import read_log, read_record
from repro.settings.request import Request

TRAIN = "-m repro train --profile smoke --recipe paper --device cpu --json --data data"
TRAIN += " --set input.val_images=null"
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _data(tmp_path):
    images = [(60, 80, [(5 + step, 5, 30, 20, 1), (40, 20, 25, 35 - step, 2)]) for step in range(9)]
    write_split(tmp_path / "data", [*images, (80, 50, [(10, 30, 30, 40, 2)])], "train2017")
    write_split(tmp_path / "data", [*images, (64, 64, []), (80, 50, [(9, 9, 30, 30)])], "val2017")


def start(folder, *flags, before=""):
    command = [sys.executable, *before.split(), *TRAIN.split(), *" ".join(flags).split()]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out and json.loads(out)


def assert_same_run(first, second, tolerance=1e-5):
    folders = [os.path.dirname(run.pop("weights")) for run in (first, second)]  # noqa: PTH120
    weights = [load_model(f"{folder}/weights.safetensors")[1].weights for folder in folders]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
    assert first | {"proposer": 0} == pytest.approx(second | {"proposer": 0}, abs=0.01)
    found = [Detections.load(f"{folder}/predictions.npz") for folder in folders]
    assert found[0].images.tolist() == found[1].images.tolist()
    assert len(set(found[0].images)) == 11


def wait_for_steps(folder, process, count=1):
    while not any(len(read_log(run)) >= count for run in folder.glob("out/runs/*")):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)
    return next(folder.glob("out/runs/*"))


@pytest.mark.parametrize(
    ("impl", "row", "batch", "nproc"),
    [
        ("repro", "joint", 6, 2),
        pytest.param("mmdet", "1c", 6, 2, marks=SLOW),
        pytest.param("repro", "1c", 16, 2, marks=SLOW),
        pytest.param("repro", "1c", 16, 8, marks=SLOW),
        pytest.param("repro", "joint", 16, 8, marks=SLOW),
        pytest.param("repro", "2c", 2, 3, marks=SLOW),
        pytest.param("mmdet", "joint", 4, 2, marks=SLOW),
    ],
)
def test_any_number_of_ranks_gives_the_run_of_one(impl, row, batch, nproc, command, tmp_path):
    flags = f"--impl {impl} --row {row} --set train.batch={batch} --set roi.score_floor=0"
    alone = command(TRAIN.removeprefix("-m repro"), flags, "--out alone").json
    together = finish(start(tmp_path, flags, f"--nproc {nproc} --out together"))
    folders = [(tmp_path / run["weights"]).parent for run in (alone, together)]
    assert read_record(folders[1]).environment["hardware"].startswith(f"{nproc} x ")
    assert read_log(folders[1])[0]["losses"] == pytest.approx(
        read_log(folders[0])[0]["losses"], rel=1e-4
    )
    assert_same_run(alone, together)


@SLOW
@pytest.mark.parametrize("nproc", [2, 8])
def test_a_rank_that_sees_only_empty_images(nproc, tmp_path):
    """Commands leave such images out of training, so this gives the workers its own split."""
    settings = ["train.batch=16", "train.steps=3", "input.val_images=null", "roi.score_floor=0"]
    planner = Planner(
        Request(data=tmp_path / "data", profile="smoke", overrides=settings, out=tmp_path),
        ["joint"],
    )
    recipe, wide = planner.catalog.recipe("joint"), [(60, 80, [])] * 48
    plan = Plan(write_split(tmp_path, wide), recipe, seed=0)
    of_last_rank = {
        view.image
        for step in range(3)
        for group in plan.groups(step)[nproc - 1 :: nproc]
        for view in group
    }
    split = write_split(
        tmp_path,
        [(60, 80, [] if image in of_last_rank else [(5, 5, 30, 20)]) for image in range(48)],
    )

    runs = []
    for ranks in (1, nproc):
        spec = planner.spec("repro", "train", recipe, tmp_path / str(ranks), nproc=ranks)
        run_all([spec.but(train_split=split.stored_in(tmp_path, "a"), device="cpu")])
        runs.append({"weights": tmp_path / str(ranks) / "weights.safetensors"})
    assert_same_run(*runs)


# A gloo thread that frees a tensor while Python shuts down aborts the process. That is rare, so
# this makes it certain.
ABORT_IF_GLOO_OUTLIVES_PYTHON = """
import os, sys

class Probe:
    def __del__(self):
        for task in os.listdir("/proc/self/task"):
            if b"gloo" in os.read(os.open(f"/proc/self/task/{task}/comm", os.O_RDONLY), 16):
                os.abort()

sys.ps1 = Probe()  # among the first things that the shutdown frees
"""


@SLOW
@pytest.mark.parametrize("row", ["1c", "2c"])
def test_two_torchrun_nodes(row, command, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ABORT_IF_GLOO_OUTLIVES_PYTHON)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d"
    flags = f"--row {row} --set train.batch=4 --set roi.score_floor=0"
    nodes = [
        start(tmp_path, flags, before=f"{torchrun} --rdzv-endpoint 127.0.0.1:{port}")
        for _ in range(2)
    ]
    [together] = filter(None, map(finish, nodes))
    assert_same_run(command(TRAIN.removeprefix("-m repro"), flags, "--out alone").json, together)


@pytest.mark.parametrize(
    "how", ["a rank is killed", pytest.param("the command is stopped", marks=SLOW)]
)
def test_a_run_on_two_ranks_ends_with_the_cause_and_leaves_no_process(how, tmp_path):
    process = start(
        tmp_path, "--row 1c --set train.steps=100000 --set train.batch=4 --nproc 2 --out out"
    )
    run = wait_for_steps(tmp_path, process)
    family = psutil.Process(process.pid).children(recursive=True)
    if how == "a rank is killed":
        next(member for member in family if member.environ().get("RANK") == "1").kill()
        assert "rank 1: The worker was ended by SIGKILL" in process.communicate()[1]
        assert (process.returncode, read_record(run).status) == (1, "failed")
    else:
        process.terminate()
        assert "Traceback" not in process.communicate()[1]
        assert load_model(run / "checkpoint.safetensors")[1].step == len(read_log(run))
    assert (len(family), psutil.wait_procs(family, timeout=10)[1]) == (3, [])


def test_a_full_disk_keeps_the_last_good_checkpoint(command, monkeypatch, tmp_path):
    save_file, flags = (
        checkpoint.save_file,
        (TRAIN.removeprefix("-m repro"), "--row 1c --checkpoint-seconds 0"),
    )

    def fill_up(tensors, path, metadata):
        if metadata["step"] == "2":
            path.write_bytes(b"half a file")
            raise SafetensorError("No space left on device")
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", fill_up)
        result = command(*flags, "--out out")
    [run] = tmp_path.glob("out/runs/*")
    assert (result.status, "No space left" in result.err, list(run.glob(".partial*"))) == (
        1,
        True,
        [],
    )
    assert load_model(run / "checkpoint.safetensors")[1].step == 1
    assert_same_run(
        command(*flags, "--out out").json, command(*flags, "--out other").json, tolerance=0
    )


@SLOW
@pytest.mark.parametrize(("impl", "kills"), [("repro", 20), ("mmdet", 3)])
def test_killed_at_random_moments_a_run_ends_with_the_very_same_weights(impl, kills, tmp_path):
    flags = f"--row joint --impl {impl} --set train.steps={15 * kills} --set roi.score_floor=0"
    flags += " --checkpoint-seconds 0"
    rng, reached = random.Random(0), 0
    for _ in range(kills):
        process = start(tmp_path, flags, "--out out")
        if rng.random() < 0.8:  # otherwise while it starts
            wait_for_steps(tmp_path, process, reached + 2)
            time.sleep(rng.uniform(0, 0.15))
        else:
            time.sleep(rng.uniform(0, 3))
        worker = psutil.Process(process.pid).children(recursive=True)
        for victim in rng.choice([[process], worker or [process], [process, *worker]]):
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGKILL)
        process.communicate()
        assert process.returncode != 0
        reached = max(map(len, map(read_log, tmp_path.glob("out/runs/*"))), default=0)

    resumed = finish(start(tmp_path, flags, "--out out"))
    [run] = tmp_path.glob("out/runs/*")
    assert ([entry["step"] for entry in read_log(run)], list(run.glob(".*"))) == (
        list(range(1, 15 * kills + 1)),
        [],
    )
    assert_same_run(resumed, finish(start(tmp_path, flags, "--out undisturbed")), tolerance=0)


@SLOW
def test_a_rank_with_nothing_to_predict_and_a_loss_that_stops_every_rank(tmp_path):
    flags = "--row 1c --set train.batch=4 --set input.val_images=1 --nproc 2"
    fine, diverging = (
        start(tmp_path, flags),
        start(tmp_path, flags, "--set train.rate=1000 --set train.steps=30"),
    )
    found = Detections.load((tmp_path / finish(fine)["weights"]).with_name("predictions.npz"))
    assert found.images.tolist() == [0] * len(found.images) != []
    assert re.search(r"not finite at step \d+ \(rpn_.*images \d+\.png", diverging.communicate()[1])
    assert diverging.returncode == 1
