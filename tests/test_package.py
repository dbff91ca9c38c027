"""The package as it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import write_dataset
from test_manual import commands

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_the_main_job_from_an_empty_folder_and_writes_only_where_it_says(source, tmp_path):
    pip, (site, folder, home) = (
        [sys.executable, "-m", "pip"],
        (tmp_path / name for name in ("site", "folder", "home")),
    )
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True
        )
        [wanted] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--target", site, wanted], check=True)
    installed = set(site.rglob("*"))
    folder.mkdir()
    home.mkdir()

    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": site,
        "HOME": home,
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    for arguments in (
        "reproduce rpn --rows c --profile smoke --out out",
        "anchors compare --no-plots --out out",
    ):
        subprocess.run(
            [site / "bin/fpn-repro", *arguments.split()], cwd=folder, env=environment, check=True
        )
    where = subprocess.check_output(
        [sys.executable, "-c", "import repro; print(repro.__file__)"], cwd=folder, env=environment
    )

    assert where.decode().startswith(str(site))
    assert ([file.name for file in folder.iterdir()], set(site.rglob("*"))) == (["out"], installed)
    assert {file.relative_to(home).parts[0] for file in home.rglob("*") if file.is_file()} == {
        ".cache"
    }
    assert "It is unclear in 1c" in (folder / "out/report.html").read_text()
    assert site / "repro/py.typed" in installed


@pytest.mark.slow
def test_the_page_on_own_code_works_from_a_wheel(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    site, folder = tmp_path / "site", tmp_path / "folder"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, ROOT], check=True)
    shutil.copytree(ROOT / "examples", folder)
    write_dataset(folder / "DIR")
    for line in commands(ROOT / "docs/own-code.md"):
        shorter = " --steps 1 --repeats 1" if line.startswith("throughput") else ""
        arguments = f"{line} --profile smoke{shorter}".split()
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run(
            [site / "bin/fpn-repro", *arguments], cwd=folder, env=environment, check=True
        )
    assert "tab:table1-verdicts" in (folder / "study/table1.tex").read_text()
