"""The HTML report."""

import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import pretend_the_code_was_edited, write_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from repro.runs.record import read_log

SMOKE = "reproduce rpn --profile smoke --rows c --json"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.rows, self.text = set(), [], [], ""
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.sources += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "tr":
            self.rows.append(attributes.get("class"))

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)


def test_the_page_holds_everything_and_needs_nothing(command, launched, tmp_path):
    data = write_dataset(tmp_path / "<script>a & b")
    result = command(SMOKE, "--out out --data", data)
    assert result.err.rstrip().endswith(str(tmp_path / "out/report.html"))
    for other in (
        "parity --rows c",
        "throughput --steps 1 --repeats 1 --impl repro",
        "anchors compare --sets fpn",
    ):
        assert command(other, "--profile smoke --out out").status == 0
    launched.clear()

    shown = Page(command("report out").out.strip())
    assert (launched, "script" in shown.tags, "<script>a & b" in shown.text) == ([], False, True)
    assert all(source.startswith(("data:image/", "#")) for source in shown.sources)
    assert [
        sum(source.startswith(f"data:image/{kind}") for source in shown.sources)
        for kind in ("png", "jpeg")
    ] == [11, 2]
    assert shown.rows[1:4] == ["published", "measured", "measured"]
    expected = [
        f"{result.json[0]['AR1000']:.1f}",
        "Not known",
        "every stage agrees",
        "projected to 8",
        "fits best",
        "input.long_side",
    ]
    assert [
        words
        for words in [*expected, "fpn-repro reproduce rpn", "mmdet 3.3.0"]
        if words not in shown.text
    ] == []
    assert len(list(tmp_path.glob("out/report/*/table1*.p??"))) == 14


def test_runs_from_elsewhere_merge_and_other_set_ups_do_not(
    command, no_plots, monkeypatch, tmp_path
):
    command(SMOKE, "--impl repro --out here")
    command(SMOKE, "--impl mmdet --seeds 2 --out there")
    command(SMOKE, "--impl repro --set train.rate=0.001 --out there")
    shutil.copytree(tmp_path / "there/runs", tmp_path / "here/runs", dirs_exist_ok=True)
    shown = Page(command("report here").out.strip())
    assert (
        shown.text.count("Table 1: RPN"),
        shown.rows.count("measured"),
        len(re.findall(r"\d ± \d", shown.text)),
    ) == (2, 3, 5)
    assert "It is unclear in 1c on generated scenes" in shown.text

    pretend_the_code_was_edited(monkeypatch)
    command(SMOKE, "--impl mmdet --out here")
    shown = Page(tmp_path / "here/report.html")
    assert (shown.text.count("Table 1: RPN"), "2 runs of other code" in shown.text) == (3, True)


def test_a_released_run_is_reported_without_its_data(command, no_plots, tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "old")
    assert Page(command("report old").out.strip()).rows.count("measured") == 1
    assert "holds no run" in command("report nowhere").err


def test_tensorboard_gets_the_logged_losses(command):
    run = Path(
        command("train --profile smoke --row 1c --tensorboard --json").json["weights"]
    ).parent
    drawn = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss/rpn_class")
    assert [event.value for event in drawn] == pytest.approx(
        [entry["losses"]["rpn_class"] for entry in read_log(run)]
    )
