"""The CUDA path with no GPU: no CPU tensor is mixed in, and no weight is unused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Autograd would ask the driver for streams. These two functions of PyTorch's then tell it that
# there is no accelerator.
NO_STREAMS = """
int _ZN2at11accelerator14getAcceleratorEb(int checked) { return 0; }
int _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(int type) { return 0; }
"""


@pytest.fixture
def rehearse(tmp_path):
    if sys.platform != "linux" or not torch.version.cuda or not shutil.which("gcc"):
        pytest.skip("needs Linux, gcc and a CUDA build of PyTorch")
    library = tmp_path / "no_streams.so"
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=NO_STREAMS, text=True, check=True)

    def run(arguments):
        script = [sys.executable, Path(__file__).with_name("cuda_rehearsal.py"), *arguments.split()]
        environment = os.environ | {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
        return json.loads(subprocess.check_output(script, cwd=tmp_path, env=environment))

    return run


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=pytest.mark.slow)])
def test_every_row_trains(precision, rehearse):
    assert {"1a", "1c", "2a", "2c", "5b", "joint"} <= rehearse(f"smoke {precision}").keys()


@pytest.mark.slow
def test_the_peak_memory_of_a_full_size_image(rehearse):
    gib = {"1c": 0.65, "2c": 0.9, "joint": 0.9, "2a": 2.6}
    assert rehearse(f"full fp32 {' '.join(gib)}") == pytest.approx(gib, rel=0.15)
