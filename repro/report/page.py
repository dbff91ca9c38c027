"""One HTML page that needs nothing beside it, from stored runs and findings alone."""

import base64
import io
import shlex
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from repro.data.images import read_image
from repro.data.split import Detections, Split
from repro.errors import InputError
from repro.files import read_json, write_text
from repro.report import answers, gather
from repro.report.comparison import Comparison
from repro.report.finding import SUFFIX, Finding, read_finding
from repro.report.pictures import against_truth
from repro.report.plots import draw_plots, write_plots
from repro.report.style import png_bytes
from repro.report.tables import as_grid, write_tables
from repro.runs.implementations import IMPLEMENTATIONS
from repro.runs.job import JOB, PREDICTIONS

PAGE = "report.html"
_SAMPLES = 3
_TOPICS = {"parity": "Parity", "throughput": "Speed", "anchors": "Anchors"}


class Picture(NamedTuple):
    caption: str
    source: str  # a data URI


def write_report(folder: Path, plotted: Mapping[Hashable, list[Path]] | None = None) -> Path:
    """`plotted` has the plots that the caller has just written, by the `contents` of their comparison. Without it,
    each set-up's tables and plots are also written as files, under report/."""
    runs = gather.stored_runs(folder)
    setups = gather.comparisons(runs)
    findings = {file: read_finding(file) for file in sorted(folder.rglob(f"*{SUFFIX}"))}
    if not setups and not findings:
        raise InputError(
            f"{folder} holds no run. Give the --out folder of an earlier command, such as outputs."
        )
    tables = [table for own in setups.values() for table in own]
    lines = answers.distinct_lines(tables)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("repro.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["command"] = lambda words: shlex.join(["fpn-repro", *words])
    page = environment.get_template("page.html").render(
        answers={
            "Do the two implementations agree?": [
                *answers.agreement(lines),
                *_answers(findings, "parity"),
            ],
            "How far are they from the paper?": list(answers.distance(lines)),
            "How fast is each?": [*answers.speed(lines), *_answers(findings, "throughput")],
        },
        tables=[
            _table(
                table, _plots(table, folder / "report" / f"{table.context.profile}-{name}", plotted)
            )
            for name, own in setups.items()
            for table in own
        ],
        topics={
            title: [
                (one, _stored_plots(one, file.parent))
                for file, one in findings.items()
                if one.topic == topic
            ]
            for topic, title in _TOPICS.items()
        },
        several_setups=len(setups) > 1,
        departures={
            name: why for table in tables for name, why in table.context.departures.items()
        },
        runs=list({record.name: record for record, _ in runs}.values()),
    )
    write_text(folder / PAGE, page)
    return folder / PAGE


def _answers(findings: dict[Path, Finding], topic: str) -> list[str]:
    return [finding.answer for finding in findings.values() if finding.topic == topic]


def _plots(
    comparison: Comparison, folder: Path, plotted: Mapping[Hashable, list[Path]] | None
) -> dict[str, bytes]:
    if plotted is None:
        write_tables(comparison, folder)
        plotted = {comparison.contents: write_plots(comparison, folder)}
    if comparison.contents in plotted:
        return {file.stem: file.read_bytes() for file in plotted[comparison.contents]}
    return {name: png_bytes(figure) for name, figure in draw_plots(comparison).items()}


def _table(comparison: Comparison, drawn: dict[str, bytes]) -> dict[str, Any]:
    plots = [
        Picture(name.replace("-", " "), _uri(content, "png")) for name, content in drawn.items()
    ]
    setup = ", ".join(
        comparison.context.model_dump(include={"data", "recipe", "profile", "precision"}).values()
    )
    return {
        "grid": as_grid(comparison),
        "setup": setup,
        "plots": plots,
        "samples": _samples(comparison),
    }


def _stored_plots(finding: Finding, folder: Path) -> list[Picture]:
    files = [folder / Path(name).name for name in finding.plots]
    return [
        Picture(file.stem, _uri(file.read_bytes(), "png"))
        for file in files
        if file.suffix == ".png" and file.is_file()
    ]


def _samples(comparison: Comparison) -> list[Picture]:
    """The boxes of the table's best row on a few images, if those are still where they were."""
    line = max(
        comparison.lines,
        key=lambda one: max(cell.mean(comparison.headline) or -1 for cell in one.cells.values()),
    )
    pictures = []
    for impl, cell in line.cells.items():
        for _, folder in list(cell.runs.values())[:1]:
            with suppress(OSError, InputError):
                truth = Split.load(
                    folder.parent.parent / "data" / Path(read_json(folder / JOB)["val_split"]).name
                )
                found = Detections.load(folder / PREDICTIONS)
                for image in np.unique(truth.images)[:_SAMPLES].tolist():
                    pixels = read_image(truth.files[image], truth.size_of(image))
                    caption = f"Row {comparison.short(line.row)}, {IMPLEMENTATIONS[impl].title}"
                    pictures.append(
                        Picture(
                            caption,
                            _jpeg(against_truth(pixels, truth, image, found, comparison.proposals)),
                        )
                    )
    return pictures


def _jpeg(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=80)
    return _uri(content.getvalue(), "jpeg")


def _uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
