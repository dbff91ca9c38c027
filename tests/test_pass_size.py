"""Passes that fit a GPU's memory, and runs that go on when one does not."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import recipe_of, write_split
from safetensors.torch import load_file

from repro.backend.device import Device
from repro.engine.pass_size import PassSize
from repro.model.detector import Detector


@pytest.mark.parametrize("gib", [16, 40, 80])
@pytest.mark.parametrize(
    ("row", "training", "gib_an_image"),  # in eager fp32, from the rehearsal on fake CUDA tensors
    [("1c", True, 0.65), ("5c", True, 1.3), ("2a", True, 2.6), ("2a", False, 2.45)],
)
def test_a_pass_leaves_half_the_memory_free(row, training, gib_an_image, gib, monkeypatch):
    card = SimpleNamespace(total_memory=gib << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    size = PassSize(recipe_of(row, profile="full"), Device("cuda"), training=training)
    assert gib / 16 < size.images((800, 1344)) * gib_an_image < gib / 2
    if row == "2a":  # its RoI head takes as much on a small image
        assert size.images((96, 128)) * 1.9 < gib / 2


@pytest.mark.parametrize(("row", "fewest"), [("1c", 1), ("joint", 2)])
def test_a_run_that_runs_out_of_memory_goes_on_in_smaller_passes(row, fewest, command, monkeypatch):
    for name in ("train2017", "val2017"):
        write_split(Path("data").resolve(), [(60, 80, [(5, 5, 30, 20, 1)])] * 4, name)
    flags = f"train --data data --profile smoke --row {row} --set train.batch=8 --json"
    roomy = command(flags, "--out roomy").json
    normalise, room = Detector.normalise, [fewest]

    def with_little_memory(model, batch):
        if len(batch.sizes) > room[0]:
            raise torch.OutOfMemoryError
        return normalise(model, batch)

    monkeypatch.setattr(Detector, "normalise", with_little_memory)
    tight = command(flags, "--out tight").json
    torch.testing.assert_close(load_file(tight["weights"]), load_file(roomy["weights"]))
    room[0] = 0
    assert "too little memory" in command(flags, "--out none").err
