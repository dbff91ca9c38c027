"""A grid as a LaTeX table that is as wide as the text. It needs only booktabs."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from repro.report.grid import Grid

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # this and the star would be read as part of the line break before them
        "]": "{]}",
        "*": "{*}",
    }
)
_LONGEST_WORD_IN_A_CELL = 10  # characters; a longer word may be broken
_LONGEST_WORD_IN_A_LINE = 30
_WIDEST_TEXT = 16  # characters; a column with longer cells gets no more room for them
_GAP_EM = 0.8  # the least between columns
_WIDE_CHARACTERS = re.compile(r"[A-Zmw%±+-]")  # about 0.8 em, where a digit is 0.5


def latex(grid: Grid, name: str) -> str:
    """Its label is tab:NAME. A line of one cell is a heading across the table."""
    sections = [[grid.header], *grid.sections]
    body = "\n\\midrule\n".join(
        "\n".join(_line(grid, cells) for cells in section) for section in sections
    )
    caption = re.sub(r"^Table \d+: ", "", grid.title)  # LaTeX numbers tables itself
    label = re.sub(r"[^A-Za-z0-9-]", "-", name)
    columns = "".join(_columns(grid))
    parts = [
        "% Needs the booktabs package.",
        r"\begin{table*}",
        rf"\caption{{{_text(caption[:1].upper() + caption[1:])}.}}",
        rf"\label{{tab:{label}}}",
        r"\smallskip\footnotesize\setlength{\tabcolsep}{0pt}",
        rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{columns}}}",
        r"\toprule",
        body,
        r"\bottomrule",
        r"\end{tabular*}",
        rf"\par\smallskip\raggedright {_text(' '.join(grid.notes))}\par",
        r"\end{table*}",
    ]
    return "\n".join(parts) + "\n"


def _columns(grid: Grid) -> Iterator[str]:
    """Numbers take the room that they need. Text shares out the rest, and wraps."""
    lines = [cells for section in grid.sections for cells in section if len(cells) > 1]
    columns = list(zip(grid.header, *lines, strict=True))
    taken = sum(max(map(_width_em, columns[index])) for index in grid.numbers)
    taken += _GAP_EM * (len(columns) - 1)
    lengths = {
        index: min(_WIDEST_TEXT, 1 + max(map(len, column)))
        for index, column in enumerate(columns)
        if index not in grid.numbers
    }
    for index in range(len(columns)):
        if index in lengths:
            share = f"{lengths[index]}/{sum(lengths.values())}"
            yield rf"p{{\dimexpr(\linewidth-{taken:.1f}em)*{share}\relax}}"
        else:
            yield "r"


def _width_em(number: str) -> float:
    shown = number.replace(" ± ", "±")
    return 0.5 * len(shown) + 0.3 * len(_WIDE_CHARACTERS.findall(shown))


def _line(grid: Grid, cells: Sequence[str]) -> str:
    if len(cells) < len(grid.header):
        # With no width of its own, it leaves the columns evenly spaced.
        heading = rf"\rlap{{\parbox[t]{{\linewidth}}{{\raggedright {_text(cells[0])}\strut}}}}"
        return rf"\multicolumn{{{len(grid.header)}}}{{l}}{{{heading}}} \\"
    written = [
        _number(cell) if index in grid.numbers else _wrapping(cell)
        for index, cell in enumerate(cells)
    ]
    return " & ".join(written) + r" \tabularnewline"  # \raggedright takes over the usual \\


def _wrapping(cell: str) -> str:
    return rf"\raggedright {_text(cell, _LONGEST_WORD_IN_A_CELL)}" if cell else ""


def _number(cell: str) -> str:
    escaped = cell.replace(" ± ", "±").translate(_ESCAPES)
    return re.sub(r"-(?=\d)", "$-$", escaped)


def _text(text: str, longest_word: int = _LONGEST_WORD_IN_A_LINE) -> str:
    def breakable(word: str) -> str:
        if len(word) <= longest_word:
            return word.translate(_ESCAPES)
        pieces = textwrap.wrap(word, longest_word // 2)
        return r"\allowbreak{}".join(piece.translate(_ESCAPES) for piece in pieces)

    return " ".join(map(breakable, text.split()))
