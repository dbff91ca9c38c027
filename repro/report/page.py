"""One HTML page that needs nothing beside it, from stored runs and findings alone."""

import base64
import io
import shlex
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from repro.backend.run_files import PREDICTIONS
from repro.data.images import read_image
from repro.data.split import Detections
from repro.errors import InputError
from repro.files import write_text
from repro.report import answers, gather
from repro.report.claim_tables import claim_grids
from repro.report.claims import judgements
from repro.report.comparison import Comparison
from repro.report.finding import SUFFIX, Finding, read_finding
from repro.report.ladder import draw_ladder, find_ladders, ladder_grid, write_ladder
from repro.report.pictures import against_truth
from repro.report.plots import draw_plots, write_plots
from repro.report.style import png_bytes
from repro.report.tables import as_grid, write_tables
from repro.runs.implementations import title_of
from repro.runs.progress import messages
from repro.runs.record import validation_split

PAGE = "report.html"
_SAMPLES = 2  # images, each shown under every row
_TOPICS = {"parity": "Parity", "throughput": "Speed", "anchors": "Anchors"}


class Picture(NamedTuple):
    caption: str
    source: str  # a data URI


def write_report(folder: Path, plotted: Mapping[Hashable, list[Path]] | None = None) -> Path:
    """`plotted` has the plots that the caller has just written, by their comparison's `contents`.
    Without it, every table and plot is also written as files, under report/."""
    runs, unreadable = gather.stored_runs(folder)
    findings = {}
    for file in sorted(folder.rglob(f"*{SUFFIX}")):
        try:
            findings[file] = read_finding(file)
        except InputError as error:
            unreadable.append(str(error))
    for reason in unreadable:
        messages.print(f"Left out: {reason}")
    tables = gather.comparisons(runs)
    tables.sort(key=lambda table: (table.setup.data, table.name, table.images_seen))
    if not tables and not findings:
        raise InputError(
            f"{folder} holds no run. Give the --out folder of an earlier command, such as outputs."
        )
    ladders = find_ladders(tables)
    if plotted is None:
        plotted = _write_files(tables, folder / "report")
        for number, rungs in enumerate(ladders, start=1):
            write_ladder(rungs, folder / "report" / f"ladder-{number}")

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
            "Do the paper's claims hold?": list(answers.claims(tables)),
            "Do the two implementations agree?": [
                *answers.agreement(lines),
                *_answers(findings, "parity"),
            ],
            "How far are they from the paper?": list(answers.distance(lines)),
            "How fast is each?": _answers(findings, "throughput"),
        },
        ladders=[_ladder(rungs) for rungs in ladders],
        tables=[_table(table, _plots(table, plotted)) for table in tables],
        topics={title: _findings_on(topic, findings) for topic, title in _TOPICS.items()},
        several_setups=len({table.name for table in tables}) < len(tables),
        departures={name: why for table in tables for name, why in table.setup.departures.items()},
        runs=list({run.record.name: run.record for run in runs}.values()),
        unreadable=unreadable,
    )
    write_text(folder / PAGE, page)
    return folder / PAGE


def _write_files(tables: list[Comparison], folder: Path) -> dict[Hashable, list[Path]]:
    """Each setup gets a folder, and another for each further table of the same name."""
    plotted = {}
    times_seen: Counter[tuple[str, str]] = Counter()
    for table in tables:
        name = f"{table.setup.profile}-{table.setup.key[:6]}"
        times_seen[name, table.name] += 1
        if times_seen[name, table.name] > 1:
            name += f"-{times_seen[name, table.name]}"
        write_tables(table, folder / name)
        plotted[table.contents] = write_plots(table, folder / name)
    return plotted


def _answers(findings: dict[Path, Finding], topic: str) -> list[str]:
    return [finding.answer for finding in findings.values() if finding.topic == topic]


def _plots(comparison: Comparison, plotted: Mapping[Hashable, list[Path]]) -> dict[str, bytes]:
    if comparison.contents in plotted:
        return {file.stem: file.read_bytes() for file in plotted[comparison.contents]}
    return {name: png_bytes(figure) for name, figure in draw_plots(comparison).items()}


def _table(comparison: Comparison, plots: dict[str, bytes]) -> dict[str, Any]:
    pictures = [Picture(name.replace("-", " "), _uri(png, "png")) for name, png in plots.items()]
    forest = [picture for picture in pictures if picture.caption.endswith("claims")]
    return {
        "grid": as_grid(comparison),
        "setup": _setup_name(comparison),
        "forest": forest,
        "claims": list(claim_grids(comparison, judgements(comparison)).values()),
        "plots": [picture for picture in pictures if picture not in forest],
        "samples": _samples(comparison),
    }


def _ladder(rungs: list[Comparison]) -> dict[str, Any]:
    figure = draw_ladder(rungs)
    plots = [Picture("ladder", _uri(png_bytes(figure), "png"))] if figure else []
    return {"grid": ladder_grid(rungs), "plots": plots}


def _setup_name(comparison: Comparison) -> str:
    setup = comparison.setup
    budget = f"{comparison.images_seen:,} images"
    return ", ".join([setup.recipe, setup.profile, setup.data, setup.precision, budget])


def _findings_on(topic: str, findings: dict[Path, Finding]) -> list[tuple[Finding, list[Picture]]]:
    chosen = {file: finding for file, finding in findings.items() if finding.topic == topic}
    return [(finding, _stored_plots(finding, file.parent)) for file, finding in chosen.items()]


def _stored_plots(finding: Finding, folder: Path) -> list[Picture]:
    files = [folder / Path(name).name for name in finding.plots]
    present = [file for file in files if file.suffix == ".png" and file.is_file()]
    return [Picture(file.stem, _uri(file.read_bytes(), "png")) for file in present]


def _samples(comparison: Comparison) -> list[list[Picture]]:
    """For each of a few images, every row's boxes on it, if the files are still where they were."""
    by_image: dict[int, list[Picture]] = {}
    for line in comparison.lines:
        impl = next((impl for impl, cell in line.cells.items() if cell.runs), None)
        if impl is None:
            continue
        runs = line.cells[impl].runs
        folder = runs[min(runs)].folder
        caption = f"{comparison.label(line)}, {title_of(impl)}"
        with suppress(OSError, InputError):
            truth = validation_split(folder)
            detections = Detections.load(folder / PREDICTIONS)
            for image in np.unique(truth.images)[:_SAMPLES].tolist():
                pixels = read_image(truth.files[image], truth.size_of(image))
                drawn = against_truth(pixels, truth, image, detections, comparison.proposals)
                by_image.setdefault(image, []).append(Picture(caption, _jpeg(drawn)))
    return list(by_image.values())


def _jpeg(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80)
    return _uri(content.getvalue(), "jpeg")


def _uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
