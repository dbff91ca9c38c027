"""Measures another revision of this code, from a copy. The checkout stays as it is."""

import os
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

from repro.errors import InputError, RunError
from repro.files import PACKAGE
from repro.harness.gate.reference import Measurement, git, load
from repro.runs.progress import messages
from repro.settings.request import Request


def measure_revision(
    name: str, request: Request, arguments: list[str], scratch: Path
) -> Measurement:
    """Runs the revision's own `gate record`, with `request` and further `arguments`."""
    commit = git("rev-parse", "--verify", "--short=10", "--end-of-options", f"{name}^{{commit}}")
    archive = scratch / "revision.tar"
    if not commit or git("archive", f"--output={archive}", commit) is None:
        raise InputError(
            f"--against: {name!r} is not a revision of the checkout at {PACKAGE.parent}."
        )
    code = scratch / "revision"
    shutil.unpack_archive(archive, code, filter="data")
    if not (code / "repro/cli/gate.py").exists():
        raise InputError(f"--against: {name} has no gate to measure itself with.")

    messages.print(f"Measuring {name} ({commit}).")
    file = scratch / "revision.json"
    record = [sys.executable, "-P", "-m", "repro", "gate", "record", str(file)]
    finished = subprocess.run(
        [*record, *_flags(request), *arguments],
        env=os.environ | {"PYTHONPATH": str(code)},
        stdout=subprocess.DEVNULL,
    )
    if finished.returncode:
        raise RunError(f"{name} could not be measured.")
    return load(file).but(commit=commit)


def _flags(request: Request) -> list[str]:
    usual = Request()
    flags = [f"--set={override}" for override in request.overrides]
    for name in {field.name for field in fields(Request)} - {"overrides", "out", "typed"}:
        value = getattr(request, name)
        if value != getattr(usual, name) or name in request.typed:
            flag = f"--{name.replace('_', '-')}"
            flags.append(flag if value is True else f"{flag}={value}")
    return flags
