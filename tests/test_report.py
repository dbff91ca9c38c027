import csv
from pathlib import Path

import pytest

from repro.metrics.summary import Summary
from repro.report.comparison import Cell, Comparison, Line
from repro.report.grid import Grid, csv_text
from repro.runs.record import Context, Record


def comparison(ours, theirs, comparable=False):
    def cell(scores):
        summaries = [Summary(scores={"AR1000": score}, curves={}, scorer="") for score in scores]
        return Cell(
            {
                seed: (Record.model_construct(summary=one), Path())
                for seed, one in enumerate(summaries)
            }
        )

    context = Context.model_construct(base_recipe="paper", comparable=comparable)
    return Comparison(
        1, True, context, [Line("1c", "FPN", {"repro": cell(ours), "mmdet": cell(theirs)})]
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "comparable", "difference", "allowed"),
    [
        ([50], [52.5], False, -2.5, 2),
        ([50], [50.4], True, -0.4, 0.5),
        ([40, 50, 60], [43, 53, 63], False, -3, 2),  # seeds vary much, but pairs do not
        ([50, 50], [50, 56], False, -3, 6),
        ([50, 90], [51], False, -1, 2),
    ],
)
def test_agreement(ours, theirs, comparable, difference, allowed):
    table = comparison(ours, theirs, comparable)
    agreement = table.agreement(table.lines[0], "mmdet")
    assert agreement == pytest.approx((difference, allowed))
    assert agreement.holds == (abs(difference) <= allowed)
    assert table.differs() != agreement.holds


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
        grid.latex().count(
            r"=a\textbar{}b\_{[}bold{]}\textless{}i\textgreater{}\textbackslash{}input\{x\}\%"
        )
        == 3
    )
    assert list(csv.reader(csv_text(["name", "gap"], [[text, -1.5]]).splitlines()))[1] == [
        "'" + text,
        "-1.5",
    ]
