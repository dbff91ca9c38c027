import csv
from pathlib import Path

import pytest

from repro.metrics.summary import Summary
from repro.report.comparison import Cell, Comparison, Line, StoredRun
from repro.report.grid import Grid, csv_text
from repro.report.latex import latex
from repro.runs.record import Record, Setup


def comparison(ours, theirs, comparable=False, gain=20):
    def cell(scores):
        runs = {}
        for seed, score in enumerate(scores):
            resampled = {"headline": [score or 0] * 3, "gain": [gain] * 3}
            summary = Summary(scores={"AR1000": score}, curves={}, **resampled)
            runs[seed] = StoredRun(Record.model_construct(summary=summary), Path())
        return Cell(runs)

    line = Line("1c", "FPN", {"repro": cell(ours), "mmdet": cell(theirs)}, comparable=comparable)
    return Comparison(1, True, Setup.model_construct(base_recipe="paper"), [line])


@pytest.mark.parametrize(
    ("ours", "theirs", "more", "difference", "verdict"),
    [
        ([50], [50], {}, 0, "unclear"),
        ([50, 90], [51], {}, -1, "unclear"),  # only one seed is in both
        ([40, 50, 60], [41, 51, 61], {}, -1, "agrees"),  # seeds vary much, but pairs do not
        ([40, 50, 60], [41, 51, 61], {"gain": 0}, -1, "unclear"),
        ([40, 50, 60], [41, 51, 61], {"comparable": True}, -1, "DIFFERS"),
        ([40, 50, 60], [43, 53, 63], {}, -3, "DIFFERS"),
        ([50, 50], [50, 56], {}, -3, "unclear"),
    ],
)
def test_agreement(ours, theirs, more, difference, verdict):
    table = comparison(ours, theirs, **more)
    assert table.agreement(table.lines[0], "mmdet")[:2] == (verdict, pytest.approx(difference))
    assert table.differs() == (verdict == "DIFFERS")


def test_an_undefined_score_gets_no_verdict():
    table = comparison([None], [None])
    assert table.agreement(table.lines[0], "mmdet") is None


@pytest.mark.parametrize(
    ("score", "comparable", "short"), [(55.4, True, False), (55.2, True, True), (9, False, False)]
)
def test_only_the_real_thing_is_judged_against_the_papers_56_3(score, comparable, short):
    assert comparison([score], [], comparable).falls_short() == short


def test_users_text_stays_text(capsys):
    text = r"=a|b_[bold]<i>\input{x}%"
    grid = Grid(text, ["name"], [[[text]]], [text])
    grid.show()
    assert capsys.readouterr().out.count(text) == 3
    assert grid.markdown().count(r"=a\|b\_\[bold\]\<i\>\\input{x}%") == 3
    assert (
        latex(grid, "name")
        .replace(r"\allowbreak{}", "")
        .count(r"=a\textbar{}b\_{[}bold{]}\textless{}i\textgreater{}\textbackslash{}input\{x\}\%")
        == 3
    )
    assert list(csv.reader(csv_text(["name", "gap"], [[text, -1.5]]).splitlines()))[1] == [
        "'" + text,
        "-1.5",
    ]
