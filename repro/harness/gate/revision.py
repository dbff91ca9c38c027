"""Measures another revision of this code, from a copy: the working tree and the repository stay as they are."""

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
    commit = git("rev-parse", "--verify", "--short=10", "--end-of-request", f"{name}^{{commit}}")
    archive, code, file = scratch / "revision.tar", scratch / "revision", scratch / "revision.json"
    if not commit or git("archive", f"--output={archive}", commit) is None:
        raise InputError(
            f"--against: {name!r} is not a revision of the checkout at {PACKAGE.parent}."
        )
    shutil.unpack_archive(archive, code, filter="data")
    if not (code / "repro/cli/gate.py").exists():
        raise InputError(f"--against: {name} has no gate to measure itself with.")

    messages.print(f"Measuring {name} ({commit}).")
    command = [
        sys.executable,
        "-P",
        "-m",
        "repro",
        "gate",
        "record",
        str(file),
        *_flags(request),
        *arguments,
    ]
    if subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(code)}, stdout=subprocess.DEVNULL
    ).returncode:
        raise RunError(f"{name} could not be measured.")
    measured = load(file)
    return measured._replace(reference=measured.reference.model_copy(update={"commit": commit}))


def _flags(request: Request) -> list[str]:
    flags, usual = [f"--set={one}" for one in request.overrides], Request()
    for name in {field.name for field in fields(Request)} - {"overrides", "out", "typed"}:
        if (value := getattr(request, name)) != getattr(usual, name):
            flags.append(f"--{name.replace('_', '-')}" + f"={value}" * (value is not True))
    return flags
