"""A table for the terminal and as Markdown and CSV. Users' text stays text in each."""

import csv
import io
import re
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Grid(NamedTuple):
    title: str
    header: Sequence[str]
    sections: Sequence[Sequence[Sequence[str]]]  # groups of lines of cells
    notes: Sequence[str] = ()
    numbers: Sequence[int] = ()  # the columns to align right

    def show(self) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column, name in enumerate(self.header):
            is_number = column in self.numbers
            table.add_column(
                name, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
            )
        for section in self.sections:
            for number, line in enumerate(section, start=1):
                table.add_row(*map(Text, line), end_section=number == len(section))
        console = Console(markup=False, highlight=False, emoji=False)
        console.width = console.width if console.is_terminal else 200
        console.print(Text(f"\n{self.title}", style="bold"), table, *self.notes, sep="\n")

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(map(_markdown, cells))} |"

        rule = "|" + "".join(
            "--:|" if column in self.numbers else "---|" for column in range(len(self.header))
        )
        body = [
            line(self.header),
            rule,
            *(line(cells) for section in self.sections for cells in section),
        ]
        notes = [f"- {_markdown(note)}" for note in self.notes]
        return "\n".join([f"# {_markdown(self.title)}", "", *body, "", *notes]) + "\n"


class Grids(NamedTuple):
    """Tables that are shown one below the other."""

    grids: Sequence[Grid]

    def show(self) -> None:
        for grid in self.grids:
            grid.show()


def csv_text(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [map(_spreadsheet, line) for line in (header, *lines)]
    )
    return text.getvalue()


def points(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.1f}"


def spread(values: Collection[float], signed: bool = False) -> str:
    """The mean, and the standard deviation if there are several."""
    if not values:
        return "n/a"
    sign = "+" if signed else ""
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{sign}.1f}{deviation}"


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.splitlines()))


def _spreadsheet(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return round(value, 3) if isinstance(value, float) else value
