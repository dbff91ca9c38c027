"""What only real processes show: signals, locks and imports."""

import json
import signal
import subprocess
import sys
import time

import pytest
from helpers import coco_file, write_json

from repro.engine.checkpoint import load_model
from repro.runs.record import read_log

TRAIN = "-m repro train --profile smoke --row 1b --out . --json --set train.steps=300"


def start(folder):
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that unless it is handled.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, *TRAIN.split()]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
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

    results = [json.loads(one.communicate()[0]) for one in [start(tmp_path), start(tmp_path)]]
    assert results[0] == results[1]
    assert read_log(folder)[: len(done)] == done
    assert [entry["step"] for entry in read_log(folder)] == list(range(1, 301))


def test_scoring_does_not_import_pytorch(tmp_path):
    files = write_json(tmp_path / "a.json", coco_file([(9, 9, [(1, 1, 5, 5)])])), write_json(tmp_path / "b.json", [])
    command = [sys.executable, "-X", "importtime", "-m", "repro", "score", *files]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert ("hotcoco" in imported, "torch" in imported) == (True, False)
