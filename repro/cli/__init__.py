"""Thin commands: parse, call a harness, print. Lazy imports keep `--help` quick."""

import atexit
import gc
import io
import signal
import sys

import typer

from repro.cli import anchors, compare, data, gate, ladder, models, reproduce, score
from repro.errors import ReproError
from repro.runs import cluster
lazy from repro.runs import launcher

app = typer.Typer(
    help="Reproduce and benchmark Feature Pyramid Networks beside MMDetection.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (reproduce, ladder, score, compare, models):
    app.add_typer(group.app)
for name, group in {"anchors": anchors, "gate": gate, "data": data}.items():
    app.add_typer(group.app, name=name)


def main() -> None:
    # A scheduler's stop is as orderly as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # a terminal may lack the letters of a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(_skip_the_last_collection)
    gc.set_threshold(200_000)  # a command makes many objects and few cycles
    try:
        if cluster.size() == 1:
            app(prog_name="fpn-repro")

        if cluster.is_follower():
            return launcher.follow()
        with launcher.leading():
            app(prog_name="fpn-repro")
    except ReproError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:  # such as an output folder that cannot be written
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except ImportError as error:
        if "libGL" not in str(error):
            raise
        fix = "pip uninstall -y opencv-python && "
        fix += "pip install --force-reinstall --no-deps opencv-python-headless"
        print(
            f"Error: the desktop build of OpenCV cannot load on this machine. Run: {fix}",
            file=sys.stderr,
        )
        sys.exit(2)


def _skip_the_last_collection() -> None:
    """It is of no use at exit, except that Triton would report all that is left as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()
