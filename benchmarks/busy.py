"""Training beside one other busy process: `python benchmarks/busy.py DATA_FOLDER`."""

import json
import statistics
import subprocess
import sys
import tempfile

REPEATS = 3


def images_per_s(out: str) -> float:
    command = [sys.executable, "-m", "repro", "throughput", "--data", sys.argv[1], "--out", out]
    command += ["--impl=repro", "--profile=small", "--steps=12", "--repeats=1", "--json"]
    [speed] = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return speed["images_per_s"]


with tempfile.TemporaryDirectory() as scratch:
    idle, busy = [], []
    for _ in range(REPEATS):
        idle.append(images_per_s(scratch))
        other = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            busy.append(images_per_s(scratch))
        finally:
            other.kill()
            other.wait()
for name, rates in {"Idle": idle, "Busy": busy}.items():
    print(f"{name}: {statistics.median(rates):.2f} images/s ({min(rates):.2f} to {max(rates):.2f})")
