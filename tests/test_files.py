"""Files are written whole or not at all, also by a library that has temporary files of its own."""

import signal
import subprocess
import sys

import numpy as np
from safetensors.numpy import save_file

from repro.files import atomic, remove_partial_files

# Past the limit on a file's size, the kernel kills the writer.
KILLED_WRITER = """
import pathlib, resource, signal, numpy, safetensors.numpy, repro.files
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
with repro.files.atomic(pathlib.Path("weights.safetensors")) as partial:
    safetensors.numpy.save_file({"a": numpy.ones(1000)}, partial)
"""


def test_what_a_killed_writer_left_is_removed(tmp_path):
    (tmp_path / "weights.safetensors").write_text("earlier")
    writer = subprocess.run([sys.executable, "-c", KILLED_WRITER], cwd=tmp_path, check=False)
    assert (writer.returncode, len(list(tmp_path.iterdir())) > 1) == (-signal.SIGXFSZ, True)
    remove_partial_files(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "weights.safetensors": "earlier"
    }


def test_weights_get_the_permissions_of_any_new_file(tmp_path):
    with atomic(tmp_path / "weights.safetensors") as partial:
        save_file({"a": np.ones(3)}, partial)
    (tmp_path / "plain").touch()
    assert (tmp_path / "weights.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode
