"""The digest of an implementation's code, and the worker's check of it."""

import subprocess
import sys
from importlib import metadata

import pytest

from repro import code_digest
from repro.code_digest import imported_code
from repro.errors import InputError
from repro.runs.implementations import implementation
from repro.runs.launcher import run_all
from repro.runs.planner import Planner
from repro.settings.request import Request

FILES = {
    "repro/__init__.py": "",
    "repro/main.py": '"""Old."""\nlazy from repro.deep.down import leaf\nimport numpy, rich, os\n',
    "repro/deep/__init__.py": "A = 1\n",
    "repro/deep/down/__init__.py": "",
    "repro/deep/down/leaf.py": 'def f(x):\n    """Old."""\n    return x + 1\n',
    "repro/unused.py": "B = 1\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("repro/main.py", "Old.", "New.", False),
        ("repro/deep/down/leaf.py", '    """Old."""\n', "    # New.\n\n", False),
        ("repro/deep/down/leaf.py", "x + 1", "(\n        x+1\n    )", False),
        ("repro/unused.py", "1", "2", False),
        ("repro/deep/down/leaf.py", "x + 1", "x + 2", True),
        ("repro/deep/__init__.py", "1", "2", True),
    ],
)
def test_what_changes_it(file, old, new, changes, monkeypatch, tmp_path):
    monkeypatch.setattr(code_digest, "PACKAGE", tmp_path / "repro")
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    before = imported_code("repro.main")
    (tmp_path / file).write_text(FILES[file].replace(old, new))
    assert (imported_code("repro.main").digest() != before.digest()) == changes
    assert before.libraries == {"numpy": metadata.version("numpy")}


@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_it_covers_every_file_that_python_imports(impl):
    known = implementation(impl)
    module = known.reference.partition(":")[0]
    script = f"import sys, {module}, repro.backend.actions; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name for name in modules if name.partition(".")[0] in ("repro", "baselines")}
    covered = {
        file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for file in known.code().files
    }
    assert ours <= covered
    assert not any(name.startswith(("repro.cli", "repro.report")) for name in covered)


@pytest.mark.parametrize(
    ("library", "changes"),
    [("mmdet", {"mmdet"}), ("opencv-python-headless", {"repro", "mmdet"}), ("rich", set())],
)
def test_a_new_version_of_a_library_that_computes_changes_it(library, changes, monkeypatch):
    before = {impl: implementation(impl).code().digest() for impl in ("repro", "mmdet")}
    version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "99" if name == library else version(name)
    )
    changed = {impl for impl in before if implementation(impl).code().digest() != before[impl]}
    assert changed == changes


def test_a_worker_refuses_a_spec_that_names_other_code(launched, tmp_path):
    spec = Planner(Request(profile="smoke", out=tmp_path), ["1c"]).row_spec("1c", "repro", 0)
    with pytest.raises(InputError, match="no longer those that the command began with"):
        run_all([spec.but(code="edited")])
    assert not any(file.exists() for file in spec.outputs)


def test_the_python_interface_imports_pytorch_only_for_a_name_that_needs_it():
    is_imported = "print('torch' in sys.modules)"
    script = f"import sys; from repro import api; {is_imported}; api.FPN; {is_imported}"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]
