"""A breakdown on disk: CSV files, pictures, and one page that needs nothing beside it."""

import base64
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from repro.data.images import read_image
from repro.data.split import Array, Split
from repro.errors import InputError
from repro.files import write_text
from repro.metrics.breakdown import Difference
from repro.report.breakdown import MOST_IMAGES, BreakdownReport, Record
from repro.report.grid import csv_text
from repro.report.pictures import side_by_side

PAGE = "compare.html"
_SCORES = "compare.csv"
_ERRORS = "compare-errors.csv"
_CONFUSION = "compare-confusion.csv"
_MOST_CONFUSED = 12


class _Bar(NamedTuple):
    """A difference and its interval, in percent of a cell's width. Zero is in the middle."""

    end: float | None
    low: float | None
    high: float | None
    verdict: str | None


def write_breakdown(report: BreakdownReport, folder: Path) -> None:
    remove_breakdown(folder)
    document = report.as_json()
    groups = {"all": "scores", "class": "by_class", "size": "by_size"}
    scores = [
        {"group": group, "metric": row["name"] if group == "all" else document["metric"], **row}
        for group, key in groups.items()
        for row in document[key]
    ]
    _write_csv(folder / _SCORES, scores)
    _write_csv(folder / _ERRORS, document["by_error"])
    if document["confusion"]:
        _write_csv(folder / _CONFUSION, document["confusion"])

    breakdown = report.breakdown
    boxes = [mistakes.shown for mistakes in breakdown.mistakes]
    pictures = []
    for image, row in report.changed_images().items():
        file = folder / row["picture"]
        pixels = _pixels(breakdown.truth, image)
        side_by_side(file, pixels, breakdown.truth, image, boxes, breakdown.proposals)
        source = f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}"
        pictures.append(row | {"source": source, "has_pixels": pixels is not None})
    write_text(folder / PAGE, _page(report, pictures))


def remove_breakdown(folder: Path) -> None:
    """Or an earlier breakdown's files would pass for part of this one."""
    pictures = [f"moved-{rank}.jpg" for rank in range(1, MOST_IMAGES + 1)]
    for name in (PAGE, _SCORES, _ERRORS, _CONFUSION, *pictures):
        (folder / name).unlink(missing_ok=True)


def _write_csv(file: Path, records: list[Record]) -> None:
    write_text(file, csv_text(list(records[0]), [list(record.values()) for record in records]))


def _pixels(truth: Split, image: int) -> Array | None:
    """None if the image is not there, as a result file's often are not."""
    if not Path(truth.files[image]).is_file():
        return None
    try:
        size = truth.size_of(image)
        return read_image(truth.files[image], size if all(size) else None)
    except OSError, InputError:
        return None


def _page(report: BreakdownReport, pictures: list[Record]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("repro.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    breakdown = report.breakdown
    confusion = None
    if not breakdown.proposals:
        confusion = report.confusion_table(_MOST_CONFUSED), _shades(report)
    return environment.get_template("breakdown.html").render(
        report=report,
        overall=(report.overall_table(), _bars(breakdown.overall)),
        by_class=(report.class_table(), _bars(breakdown.by_class)),
        by_size=(report.size_table(), _bars(breakdown.by_size)),
        confusion=confusion,
        pictures=pictures,
    )


def _bars(rows: list[Difference]) -> list[_Bar]:
    extent = max(abs(value or 0) for row in rows for value in (row.change, row.low, row.high))

    def place(value: float | None) -> float | None:
        return None if value is None else round(50 + 50 * value / (extent or 1), 1)

    return [_Bar(place(row.change), place(row.low), place(row.high), row.verdict) for row in rows]


def _shades(report: BreakdownReport) -> list[list[float]]:
    """For each cell of the confusion matrix, from -1 for the worst change to 1 for the best."""
    _, a, b = report.confusion_matrix(_MOST_CONFUSED)
    gains = np.where(np.eye(len(a), dtype=bool), b - a, a - b)
    return (gains / max(1, abs(gains).max())).round(2).tolist()
