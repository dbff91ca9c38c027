import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from repro import cli
from repro.backend.run_files import SPEC
from repro.files import write_text
from repro.report import page, plots
from repro.runs import executor, launcher
from repro.runs.perform import perform
from repro.runs.slot import Slot

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["FPN_REPRO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FPN_REPRO_TEST_DATA"):
        pytest.skip("set FPN_REPRO_TEST_DATA to the folder of real test data")
    return Path(os.environ["FPN_REPRO_TEST_DATA"])


@pytest.fixture
def launched(monkeypatch):
    """Does runs in this process, which saves importing PyTorch and lets a test plant faults."""
    all_specs = []

    def launch(specs, _slot=None):
        outcomes = []
        for spec in specs:
            all_specs.append(spec)
            write_text(spec.folder / SPEC, spec.model_dump_json())
            outcomes.append(perform(spec.folder, lambda *_: None))
        return outcomes

    monkeypatch.setattr(launcher, "launch", launch)
    # A run sets signal handlers, which only the main thread may do.
    monkeypatch.setattr(executor, "share_out", lambda *_: [Slot()])
    return all_specs


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(launched, monkeypatch, capsys, tmp_path):
    """Runs `fpn-repro` in this process, from an empty folder. Text, but no path, is split."""
    monkeypatch.chdir(tmp_path)

    def run(*parts):
        arguments = [
            word
            for part in parts
            for word in (part.split() if isinstance(part, str) else [str(part)])
        ]
        monkeypatch.setattr(sys, "argv", ["fpn-repro", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return Result(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """They take longer than the smoke runs that they show."""
    for module in (plots, page):
        monkeypatch.setattr(module, "draw_plots", lambda *_: {})
