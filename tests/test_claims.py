"""Verdicts on the paper's claims and on a user's rows, the ladder, and how they are shown."""

import csv
import re
import shutil
import subprocess

import numpy as np
import pytest
from made_up_runs import only_table, write_runs
from scipy import stats

from repro.metrics.agreement import estimate, side_of_zero
from repro.metrics.by_image import resampled_counts
from repro.report.claims import judgements, papers_claims
from repro.report.gather import comparisons, stored_runs
from repro.report.ladder import draw_ladder, find_ladders
from repro.report.plots import draw_plots
from repro.report.style import save
from repro.report.tables import for_terminal, write_tables

SCORES = {"1c": [50, 51, 52], "1a": [40, 41.5, 42], "1f": [60, 61, 63], "1d": [48, 52, 49]}
MINE = """rows:
  wide: {title: %s, against: 1c, settings: {rpn: {shared_head: false}}}
"""


def lines_of(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def test_the_published_differences_are_the_papers():
    of_table_1 = [8.0, 6.8, 10.2, 5.0, 3.4, 12.9]
    of_table_2 = [2.0, 5.1, 9.0, 2.6, 0.5, 2.1]
    expected = [*of_table_1, *of_table_2, 2.3, 3.8, 0.4, 0.2]
    assert [claim.published for claim in papers_claims()] == expected


def test_each_verdict_reaches_every_format(tmp_path, capsys):
    write_runs(tmp_path, SCORES)
    table = only_table(tmp_path)
    write_tables(table, tmp_path)
    lines = lines_of(tmp_path / "table1-claims.csv")
    assert " ".join(lines[0]) == "row against metric impl difference low high published verdict"
    assert [(line["against"], line["metric"], line["verdict"]) for line in lines] == [
        ("a", "AR1000", "holds"),
        ("d", "AR1000", "unclear"),
        ("f", "AR1000", "reversed"),
        ("a", "AR1000s", "holds"),
    ]
    of_seeds_alone = stats.ttest_rel(SCORES["1c"], SCORES["1d"]).confidence_interval()
    assert 0 < of_seeds_alone.low - float(lines[1]["low"]) < 0.1

    for_terminal(table).show()
    files = [(tmp_path / f"table1.{kind}").read_text() for kind in ("md", "tex")]
    for shown in (capsys.readouterr().out, *files):
        assert "claims, on cells (quick profile)" in shown
        assert re.search(r"holds.*unclear, needs about \d+ seeds.*reversed", shown, re.DOTALL)
        assert "not run" not in shown


def test_one_seed_settles_nothing(tmp_path):
    write_runs(tmp_path, {"1c": [50, 50, 50], "1a": [10]})
    assert {(found.verdict, found.interval) for found in judgements(only_table(tmp_path))} == {
        ("unclear", None)
    }


@pytest.mark.parametrize(
    ("change", "claims"),
    [("train.optimiser=adamw", 4), ("pyramid.channels=8", 4), ("rpn.levels=[4]", 0)],
)
def test_shared_changes_are_named_and_another_architecture_gets_no_claim(change, claims, tmp_path):
    write_runs(tmp_path, SCORES, change)
    grids = for_terminal(only_table(tmp_path)).grids
    assert len(judgements(only_table(tmp_path))) == claims
    assert f"changed settings: {change}." in " ".join(grids[-1].notes).lower()


@pytest.mark.parametrize(
    ("settings", "claims"), [("train: {rate: 0.5}", 2), ("pyramid: {channels: 8}", 0)]
)
def test_a_row_may_have_its_own_rate_but_not_its_own_width(settings, claims, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(f"rows: {{1c: {{table: 1, title: FPN, settings: {{{settings}}}}}}}")
    write_runs(tmp_path, {"1c": [5, 6], "1a": [1, 2]}, recipe=recipe)
    assert len(judgements(only_table(tmp_path))) == claims


@pytest.mark.parametrize(
    ("seeds", "images", "seed_noise", "image_noise"),
    [(2, 24, 3, 10), (3, 24, 1, 10), (3, 200, 1, 10), (10, 12, 0.5, 10)],
)
def test_equal_rows_seldom_hold_or_reverse(seeds, images, seed_noise, image_noise):
    rng, studies = np.random.default_rng(0), 1000
    shares = np.vstack([np.ones(images), resampled_counts(images, 200)]) / images
    wrong = 0
    for _ in range(studies):
        by_image = rng.normal(0, image_noise, images) + rng.normal(0, seed_noise, (seeds, 1))
        wrong += side_of_zero(estimate(by_image @ shares.T, images)) != 0
    assert wrong <= 0.05 * studies


def test_a_users_row_gets_a_verdict_its_cost_and_the_reason_for_a_gap(tmp_path):
    (tmp_path / "mine.yaml").write_text(MINE % "wider")
    how = {"recipe": tmp_path / "mine.yaml"}
    write_runs(tmp_path, {"1c": [50, 51, 52], "wide": [55, 56, 57]}, **how)
    write_runs(tmp_path, {"1c": [50, 51, 52], "wide": [45, 46, 47]}, impl="gone.py:Mine", **how)
    write_tables(only_table(tmp_path), tmp_path)
    assert [
        (line["row"], line["against"], line["impl"], line["published"], line["verdict"])
        for line in lines_of(tmp_path / "table1-claims.csv")
    ] == [("wide", "c", "repro", "", "better"), ("wide", "c", "gone.py:Mine", "", "worse")]
    shown = (tmp_path / "table1.md").read_text()
    assert "| (c) FPN | Mine | 2.00 | 2.50 | 40.00 |" in shown
    assert "| (wide) wider | ours | 4.00 | 2.50 | 40.00 |" in shown
    assert "ours only; MMDetection's RPN has one head for all levels" in shown


def test_a_class_at_zero_is_named(tmp_path):
    write_runs(tmp_path, {"2c": [30]})
    assert "(c) ours: scores zero on platelet." in for_terminal(only_table(tmp_path)).grids[0].notes


def test_curves_show_the_mean_and_the_seeds_on_the_images_that_were_used(tmp_path):
    write_runs(tmp_path, {"1c": [40, 44, 60]})
    score_axes, _ = draw_plots(only_table(tmp_path))["curves"].axes
    assert score_axes.lines[0].get_xydata().tolist() == [[0, 0], [2, 24], [4, 48]]
    assert set(score_axes.collections[0].get_paths()[0].vertices[:, 1]) == {0, 20, 30, 40, 60}
    assert "9 of the 200" in score_axes.get_ylabel()


def test_a_report_finds_the_ladder_in_records_alone(command, no_plots, tmp_path):
    for steps, lead in ((400, 5), (100, -5)):
        scores = {"1c": [20 + lead, 21 + lead], "1f": [20, 21]}
        write_runs(tmp_path / f"out/{steps}", scores, f"train.steps={steps}")
    write_runs(tmp_path / "out/rate", scores, "train.steps=800", "train.rate=0.5")
    write_runs(tmp_path / "out/code", scores, "train.steps=1600", code="b2")
    assert command("report out").status == 0

    [file] = tmp_path.glob("out/report/*/table1-ladder.csv")
    assert [(line["images_seen"], line["verdict"]) for line in lines_of(file)] == [
        ("200", "reversed"),
        ("800", "holds"),
    ]
    assert 'alt="Plot: ladder"' in (tmp_path / "out/report.html").read_text()
    [rungs] = find_ladders(comparisons(stored_runs(tmp_path / "out")[0]))
    measured, published, _ = draw_ladder(rungs).axes[0].lines
    assert measured.get_xydata().tolist() == [[200, -5], [800, 5]]
    assert published.get_xydata().tolist() == [[640_000, 5.0]]


@needs("pdflatex")
def test_latex_fits_an_article(tmp_path):
    (tmp_path / "mine.yaml").write_text(MINE % f"'[a] * 100% & {'long_name' * 12}'")
    how = {"recipe": tmp_path / "mine.yaml", "data": "my_data_" * 10}
    detectors = {f"2{row}": [20 + at, 41.5, 12 * at] for at, row in enumerate("abcdef")}
    for name, scores in (("rpn", SCORES | {"wide": [1, 50, 99]}), ("detectors", detectors)):
        for impl in ("repro", f"a.py:{'Mine' * 9}" if name == "rpn" else "mmdet"):
            write_runs(tmp_path / name, scores, impl=impl, **how)
        write_tables(only_table(tmp_path / name), tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        r"\begin{document}\input{table1}\input{table2}\end{document}"
    )
    compiling = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    log = subprocess.run(compiling, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"Overfull.*|.*too large.*", log) == []
    labels = re.findall(r"newlabel\{tab:(.*?)\}", (tmp_path / "paper.aux").read_text())
    assert labels[:4] == ["table1", "table1-claims", "table1-verdicts", "table1-costs"]
    assert r"\caption{RPN proposals, on " in (tmp_path / "table1.tex").read_text()


def test_a_plot_has_no_type_3_font(tmp_path):
    write_runs(tmp_path, SCORES)
    save(draw_plots(only_table(tmp_path))["claims"], tmp_path / "claims.png")
    content = (tmp_path / "claims.pdf").read_bytes()
    assert (b"/Type3" in content, b"/FontFile2" in content) == (False, True)
