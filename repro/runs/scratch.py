"""A folder for runs whose files are not kept."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from repro.backend.run_files import WORKER_OUTPUT
from repro.errors import RunError
from repro.files import write_text
from repro.runs import cluster


@contextmanager
def scratch_folder(purpose: str) -> Iterator[Path]:
    """Several machines share the current folder, but not the temporary one."""
    folder = Path(
        tempfile.mkdtemp(prefix=f"fpn-repro-{purpose}-", dir="." if cluster.size() > 1 else None)
    ).resolve()
    logs = {}
    try:
        yield folder
    except RunError:
        logs = {
            file: file.read_bytes() for file in folder.rglob(WORKER_OUTPUT)
        }  # the message may point to one
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        for file, content in logs.items():
            write_text(file, content.decode(errors="replace"))
