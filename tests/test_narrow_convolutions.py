"""With AVX2 alone, oneDNN's backward pass is faulty for a narrow, strided 1x1 convolution."""

import json
import os
import subprocess
import sys

import pytest
import torch

from repro.backend.checkpoint import load_model


@pytest.mark.usefixtures("no_plots")
def test_a_narrow_backbone_trains_as_it_does_without_onednn(command, monkeypatch, tmp_path):
    flags = "reproduce rpn --profile smoke --rows c --json --set backbone.width=2"
    held_to_avx2 = subprocess.check_output(
        [sys.executable, "-m", "repro", *flags.split(), "--out=avx2"],
        cwd=tmp_path,
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "2"},
        timeout=300,  # the fault can also hang
    )
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    plain = command(flags, "--out plain").json

    assert [run["impl"] for run in plain] == ["repro", "mmdet"]
    for runs in zip(json.loads(held_to_avx2), plain, strict=True):
        weights = [load_model(f"{run['run']}/weights.safetensors")[1].weights for run in runs]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
