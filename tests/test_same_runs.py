"""Which runs are reused, which share a cell or a table, and what may stand beside them."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_dataset
from PIL import ExifTags, Image

ROOT = Path(__file__).parent.parent
RPN = "reproduce rpn --profile smoke --out out --impl repro"
pytestmark = pytest.mark.usefixtures("no_plots")


def lines_of(file):
    return list(csv.DictReader(Path(file).read_text(encoding="utf-8").splitlines()))


def measured(file):
    """The row and seed of each measured line."""
    return [
        (line["row"], int(line["seed"])) for line in lines_of(file) if line["kind"] == "measured"
    ]


def reported(command, table="table1"):
    """What each table that `report` writes has measured."""
    assert command("report out").status == 0
    return sorted(measured(file) for file in Path("out/report").glob(f"*/{table}.csv"))


def test_a_later_command_with_fewer_seeds_drops_none(command):
    command(RPN, "--rows c --seeds 3")
    command(RPN, "--rows a")
    expected = [("a", 0), ("c", 0), ("c", 1), ("c", 2)]
    assert measured("out/table1.csv") == expected
    assert reported(command) == [expected]


def test_detectors_on_proposals_from_other_anchors_are_not_seeds(command, tmp_path):
    detector = "reproduce detection --profile smoke --out out --impl repro --rows 2c"
    for ratios, seeds in (("[1]", 2), ("[0.5, 2]", 1)):
        rpn = f"{{table: 1, title: FPN, settings: {{anchors: {{ratios: {ratios}}}}}}}"
        (tmp_path / "mine.yaml").write_text(f"rows: {{1c: {rpn}}}")
        command(detector, f"--recipe mine.yaml --seeds {seeds}")
    assert reported(command, "table2") == [[("c", 0)], [("c", 0), ("c", 1)]]
    assert "published" not in {line["kind"] for line in lines_of("out/table2.csv")}


def test_a_row_that_was_defined_anew_gets_a_table_of_its_own(command, tmp_path):
    for ratios, seeds in (("[1]", 2), ("[2]", 1), ("[1]", 1)):
        row = f"{{table: mine, settings: {{anchors: {{ratios: {ratios}}}}}}}"
        (tmp_path / "mine.yaml").write_text(f"rows: {{r: {row}}}")
        command(RPN, f"--recipe mine.yaml --rows r --seeds {seeds}")
    assert measured("out/mine.csv") == [("r", 0), ("r", 1)]  # the last command's, though older
    assert reported(command, "mine") == [[("r", 0)], [("r", 0), ("r", 1)]]


def test_a_backbone_file_counts_by_its_content(command, launched, tmp_path):
    from repro.backend.checkpoint import load_model

    def write_backbone(name, seed):
        trained = command(f"train --profile smoke --row 1c --json --seed {seed}").json
        weights = load_model(trained["weights"])[1].weights
        kept = {key[9:]: weights[key] for key in weights if key.startswith("backbone.")}
        torch.save(kept, tmp_path / name)

    flags = "--rows c --set backbone.style=torchvision --set backbone.weights="
    for seed, seeds in ((0, 2), (1, 1)):
        write_backbone("a.pth", seed)
        command(RPN, f"{flags}a.pth --seeds {seeds}")
    assert reported(command) == [[("c", 0)], [("c", 0), ("c", 1)]]

    launched.clear()
    (tmp_path / "a.pth").rename("b.pth")
    command(RPN, f"{flags}b.pth")
    assert (launched, len(reported(command))) == ([], 2)


def test_a_run_that_two_setups_share_stands_in_both_tables(command, launched):
    command(RPN, "--rows a,c")
    command(RPN, "--rows a --anchors c4-15")  # those are row a's anchors
    assert len(launched) == 2
    assert reported(command) == [[("a", 0)], [("a", 0), ("c", 0)]]


@pytest.mark.parametrize("edit", ["its EXIF rotation", "a pixel in the middle"])
def test_an_edited_image_starts_a_new_run(edit, command, launched, tmp_path):
    file = write_dataset(tmp_path / "data") / "train2017/1.png"
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8))

    def save(edited):
        if edit == "its EXIF rotation":
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = 3 if edited else 1
            noise.save(file, "JPEG", quality=100, exif=exif)
        else:
            noise.putpixel((40, 30), (255 if edited else 0, 0, 0))
            noise.save(file, "BMP")
        os.utime(file, (0, 0))  # as a copy that keeps times would have it

    for edited in (False, False, True):
        save(edited)
        assert command(RPN, "--rows c --data data").status == 0
    assert len(launched) == 2


@pytest.mark.parametrize(
    ("flags", "is_called_fpn", "has_published"),
    [
        ("--set train.steps=2", True, True),
        ("--anchors fpn", True, True),
        ("--anchors c4-15", False, False),
        ("--set pyramid.lateral=false", False, False),
        ("--set anchors.ratios=[1]", True, False),
        ("--set train.momentum=0.5", True, False),
    ],
)
def test_published_numbers_stand_only_beside_the_papers_row(
    flags, is_called_fpn, has_published, command
):
    shown = command(RPN, "--rows c", flags).out
    [line] = [line for line in lines_of("out/table1.csv") if line["kind"] == "measured"]
    assert (line["model"].startswith("FPN"), "56.3" in shown) == (is_called_fpn, has_published)
    assert (line["model"] == "FPN") == has_published


def test_untrained_models_do_not_agree(command):
    both = "reproduce rpn --profile smoke --out out --rows c --seeds 2 --set train.steps=0"
    shown = command(both).out
    assert "agrees" not in shown
    assert "unclear (ours +0.0, +0.0 to +0.0, margin 2, not shown that both learned)" in shown

    # Nor do the wall times of such runs say anything about speed.
    speed = Path("out/report.html").read_text().partition("How fast is each?")[2]
    assert speed.split("</section>")[0].split() == ["</h2>", "<p>Not", "measured.</p>"]


@pytest.mark.parametrize("content", ['{"level": 3}', "[1]", "no JSON", '{"format": 7}'])
def test_another_programs_record_is_named_and_left_out(content, command, tmp_path):
    (tmp_path / "out/game").mkdir(parents=True)
    for name in ("record.json", "a.finding.json"):
        (tmp_path / "out/game" / name).write_text(content)
    assert command(RPN, "--rows c").status == 0
    result = command("report out")
    assert (result.status, result.err.count("Left out: out/game/")) == (0, 2)


@pytest.mark.parametrize("lost", ["weights.safetensors", "predictions.npz"])
def test_a_run_that_has_lost_a_file_is_not_done(lost, command):
    train = "train --profile smoke --row 2c --json"
    first = command(train).json
    for model in ("weights", "proposer"):
        file = Path(first[model]).with_name(lost)
        file.unlink()
        result = command(train)
        assert (result.json, file.exists()) == (first, True)
        assert f"{file} is missing" in result.err


class Checkout:
    """A copy of the code, which can be edited and run."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("repro", "baselines", "configs"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc"))
        (folder / "results").mkdir()
        shutil.copy(ROOT / "results/published.csv", folder / "results")

    def edit(self, file, old, new):
        [path] = self.folder.glob(file)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, count=1))

    def train(self, *flags):
        command = [sys.executable, "-m", "repro", "train", "--profile=smoke", "--row=1c", "--json"]
        result = subprocess.run([*command, *flags], cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return Path(json.loads(result.stdout)["weights"]).parent.name


def test_edited_code_starts_a_new_run_and_an_edited_comment_does_not(tmp_path):
    checkout = Checkout(tmp_path)
    first = checkout.train()
    checkout.edit("repro/model/rpn.py", '"""The region', '# A comment.\n\n"""Reworded: the region')
    assert checkout.train() == first
    checkout.edit("repro/*/foreign.py", '"module."', '"wrapped."')
    assert checkout.train() != first
    assert checkout.train("--resume", first) == first
