"""The manual's commands run, its links lead somewhere, and its tables say what results/ holds."""

import configparser
import csv
import json
import re
import shlex
import shutil
import statistics
from pathlib import Path

import pytest
from helpers import write_dataset, write_json

from repro import cli
from repro.report.gather import comparisons, stored_runs
from repro.report.tables import write_tables

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
STUDY = ROOT / "results/coco-mini/README.md"
SCALED = (
    "reproduce",
    "ladder",
    "train",
    "parity",
    "throughput",
    "anchors compare",
    "anchors search",
    "gate record",
    "weights import",
)
SMALLER = {
    "reproduce rpn": "--rows c",
    "reproduce detection": "--rows 2c",
    "ladder": "--rows a,c --seeds 1 --steps 2,4 --impl repro",
    "throughput": "--steps 1 --repeats 1 --impl repro",
}


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def commands(file):
    """As the arguments of `fpn-repro`, with tox targets spelled out."""
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    for line in "".join(re.findall(r"```sh\n(.*?)```", text(file), re.DOTALL)).splitlines():
        if target := re.search(r"tox -e ([\w-]+)(?: -- ([^#]*))?", line):
            line = tox[f"testenv:{target[1]}"]["commands"].splitlines()[-1]
            line = re.sub(r"\{posargs:?(.*)\}", target[2] or r"\1", line)
        if line.startswith("fpn-repro"):
            yield shlex.join(shlex.split(line, comments=True)[1:])


def table(file, first_heading):
    """The cells of the first table that begins with that heading."""
    lines = re.search(
        rf"^\| {re.escape(first_heading)} \|.*?\n(?=\n|\Z)", text(file), re.DOTALL | re.MULTILINE
    )[0]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines.splitlines()[2:]]


@pytest.mark.parametrize(
    "file", [file for file in PAGES if any(commands(file))], ids=lambda file: file.name
)
def test_the_commands_run_at_the_smoke_profile(file, command, no_plots, monkeypatch, tmp_path):
    monkeypatch.setattr(cli.data, "download_coco", lambda root, *_: write_dataset(root))
    data, written = write_dataset(tmp_path / "DIR"), "\n".join(commands(file))
    for name in ("COCO_FOLDER", "bccd", "coco-sample", "photos"):
        shutil.copytree(data, tmp_path / name)
    shutil.copytree(ROOT / "results/gate", tmp_path / "results/gate")
    for folder in (tmp_path, tmp_path / "examples"):
        shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    shutil.copy(data / "annotations/instances_val2017.json", tmp_path)
    found = [
        annotation | {"score": 0.5}
        for annotation in json.loads((tmp_path / "instances_val2017.json").read_text())[
            "annotations"
        ]
    ]
    for name in ("detections", "proposals", "old", "new"):
        write_json(tmp_path / f"{name}.json", found)
    (tmp_path / "mine.yaml").write_text(
        (re.findall(r"```yaml\n(.*?)```", text(file), re.DOTALL) or [""])[0]
    )
    if "WEIGHTS" in written:
        shutil.copy(
            command("train --profile smoke --data DIR --json").json["weights"], tmp_path / "WEIGHTS"
        )
        assert command("weights export WEIGHTS faster_rcnn_r50_fpn_1x_coco.pth").status == 0

    for line in commands(file):
        # Ranks, other weights, other revisions and compiled operators have tests of their own.
        line = re.sub(
            r"--nproc \d+|--set backbone\.\S+|--against \S+|--impl \S*compiled-ops\S*"
            r"|--objects \d+",
            "",
            line,
        )
        line = re.sub(r"--shape \S+", "--shape 64x96", line)
        if line.startswith("gate check"):
            line += " --level fixed"
        line += "".join(
            f" {flags}"
            for start, flags in SMALLER.items()
            if line.startswith(start) and "--rows" not in line
        )
        line = line.replace("--rows all", "--rows 1c").replace("--seeds 3", "--seeds 2")
        result = command(line, "--profile smoke" if line.startswith(SCALED) else "")
        assert result.status == 0, (line, result.err)


@pytest.mark.parametrize("file", [*PAGES, STUDY], ids=lambda file: file.name)
def test_links(file):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(file)):
        linked = file.parent / target if target else file
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(linked), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ], anchor


def test_the_readmes_table():
    runs = list(csv.DictReader(text("results/generated-demo/table1.csv").splitlines()))
    for row, *scores in table("README.md", "AR1000"):
        by_source = [
            [
                float(run["AR1000"])
                for run in runs
                if (run["row"], run["source"]) == (row[1], source)
            ]
            for source in ("repro", "mmdet", "Lin et al. 2017")
        ]
        assert scores == [f"{statistics.fmean(values):.1f}" for values in by_source]


@pytest.mark.parametrize(
    "folder",
    sorted(runs.parent for runs in ROOT.glob("results/**/runs")),
    ids=lambda folder: folder.name,
)
def test_a_stored_table_is_what_its_records_give(folder, tmp_path):
    runs, unreadable = stored_runs(folder)
    for comparison in comparisons(runs):
        write_tables(comparison, tmp_path)
    assert unreadable == []
    stored = list(folder.glob("*.csv"))
    assert stored
    assert [text(tmp_path / file.name) for file in stored] == [text(file) for file in stored]


def test_the_studys_table():
    for row, *scores in table(STUDY, "AR1000, mean of three seeds"):
        for steps, score in zip((125, 500, 1250), scores, strict=False):
            runs = csv.DictReader(text(STUDY.parent / f"steps-{steps}/table1.csv").splitlines())
            ours = [run for run in runs if (run["row"], run["source"]) == (row[1], "repro")]
            assert score == f"{statistics.fmean(float(run['AR1000']) for run in ours):.1f}"


def test_the_table_of_speeds():
    stored = [
        json.loads(file.read_text()) for file in ROOT.glob("results/throughput/*.finding.json")
    ]
    by_file = {
        f"{finding['data'][0]['images_per_s']:#.3g}": {
            speed["impl"]: speed for speed in finding["data"]
        }
        for finding in stored
    }
    lines = table("docs/benchmarks.md", "Task") + table("docs/benchmarks.md", "Other workloads")
    assert len(lines) == len(stored)
    for _, ours, theirs, lead, *_ in lines:
        rates = {impl: speed["images_per_s"] for impl, speed in by_file[ours].items()}
        best = max(rate for impl, rate in rates.items() if impl.startswith("mmdet"))
        assert (theirs, lead) == (f"{best:#.3g}", f"{rates['repro'] / best:.2f}x")


def test_the_table_of_planted_faults():
    study = {
        change["name"]: change
        for change in map(json.loads, text("results/gate/study.jsonl").splitlines())
    }
    lines = table("docs/gate.md", "Planted fault")
    assert len(lines) == sum("parity" in change for change in study.values())
    for name, level, parity in lines:
        caught = f"{study[name]['level']}: {study[name]['score']} {study[name]['change']:+.2f}"
        assert (level, parity) == (
            caught if study[name]["status"] == 1 else "missed",
            study[name]["parity"] or "missed",
        )


def test_the_table_of_anchor_sets():
    stored = {
        anchor_set["anchor_set"]: anchor_set
        for anchor_set in json.loads(text("results/anchors-coco/anchors.finding.json"))["data"]
    }
    lines = table("docs/anchors.md", "Set")
    assert len(lines) == len(stored)
    for name, _, anchors, iou, covered in lines:
        numbers = stored[name]
        assert [anchors, iou, covered] == [
            f"{numbers['anchors_per_image']:,.0f}",
            f"{numbers['mean_best_iou']:.3f}",
            f"{numbers['covered_50']:.1f}",
        ]
