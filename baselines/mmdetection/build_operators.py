"""Compiles mmcv's own operators: `python -m baselines.mmdetection.build_operators`.

Only the compiled library is kept, in the user's cache, so the installed `mmcv-lite` stays as it is.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from repro.files import atomic, cache_folder

VERSION = "2.1.0"


def library_file() -> Path:
    name = f"_ext{sysconfig.get_config_var('EXT_SUFFIX')}"
    return cache_folder() / f"mmcv-{VERSION}-torch-{metadata.version('torch')}" / name


def build(scratch: Path) -> Path:
    tools = scratch / "tools"
    path = os.pathsep.join([str(tools / "bin"), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(tools), "PATH": path}

    def python(*arguments: str, folder: Path = scratch) -> None:
        subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True)

    # mmcv's setup.py imports pkg_resources, which later versions of setuptools lack.
    python("-m", "pip", "install", "--quiet", "--target", str(tools), "setuptools<80", "ninja")
    python(
        "-m",
        "pip",
        "download",
        "--no-deps",
        "--no-binary",
        "mmcv",
        "--no-build-isolation",
        f"mmcv=={VERSION}",
    )
    shutil.unpack_archive(scratch / f"mmcv-{VERSION}.tar.gz", scratch, filter="data")
    source = scratch / f"mmcv-{VERSION}"
    setup = source / "setup.py"
    setup.write_text(
        setup.read_text().replace("-std=c++17", "-std=c++20")
    )  # as PyTorch's headers now need
    python("setup.py", "build_ext", "--inplace", folder=source)
    return source / "mmcv" / library_file().name


if __name__ == "__main__":
    if not library_file().exists():
        with (
            tempfile.TemporaryDirectory(prefix="fpn-repro-mmcv-") as name,
            atomic(library_file()) as partial,
        ):
            shutil.copyfile(build(Path(name)), partial)
    print(f"mmcv's compiled operators are in {library_file()}")
