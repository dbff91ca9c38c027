"""The look that all plots share."""

import io
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal
from warnings import catch_warnings, filterwarnings

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import NullFormatter

from repro.files import atomic
from repro.report.pictures import COLOURS

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "0.8",
    "grid.color": "0.88",
    "legend.frameon": False,
    "figure.autolayout": False,  # or a user's defaults would lay a figure out again
    "figure.constrained_layout.use": False,
    "text.parse_math": False,  # a class may be called $a$
    "font.family": "DejaVu Sans",
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3
}
_DPI = 110
_CHARACTERS_PER_INCH = 11  # of a heading


def styled() -> AbstractContextManager[None]:
    """Use it around, or as a decorator of, whatever builds a figure."""
    return mpl.rc_context(_STYLE)


def panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(
        figsize=(max(8.5, size[0] * columns), size[1] * rows + 0.5), layout="compressed"
    )
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def heading(figure: Figure, *lines: str) -> None:
    width = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    figure.suptitle("\n".join(textwrap.fill(line, width) for line in lines), fontsize=11)


def legend_below(figure: Figure, entries: Sequence[tuple[str, Artist]], columns: int = 3) -> None:
    labels, handles = zip(*entries, strict=True)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def cycled[Choice](choices: Sequence[Choice], number: int) -> Choice:
    return choices[number % len(choices)]


def png_bytes(figure: Figure) -> bytes:
    return _rendered(figure, format="png", dpi=_DPI)


def save(figure: Figure, png: Path) -> None:
    """Writes the PNG, and a PDF beside it."""
    with atomic(png) as partial:
        partial.write_bytes(png_bytes(figure))
    with atomic(png.with_suffix(".pdf")) as partial:
        partial.write_bytes(_rendered(figure, format="pdf", metadata={"CreationDate": None}))


def _rendered(figure: Figure, **how: Any) -> bytes:
    with styled(), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing")  # the tables hold the name in full
        _lay_out_once(figure)
        figure.savefig(content := io.BytesIO(), **how)
    return content.getvalue()


def _lay_out_once(figure: Figure) -> None:
    """While a figure has a layout engine, even the one named "none", saving draws it twice."""
    if engine := figure.get_layout_engine():
        figure.set_dpi(_DPI)
        engine.execute(figure)
        figure.set_layout_engine(None)


def plain_log_axis(axes: Axes, which: Literal["x", "y"], base: int = 2) -> None:
    """The usual labels of a log axis are formulas, which this style shows unparsed."""
    getattr(axes, f"set_{which}scale")("log", base=base)
    getattr(axes, f"{which}axis").set(major_formatter="{x:g}", minor_formatter=NullFormatter())


def shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 32 else f"{name[:31]}…"
