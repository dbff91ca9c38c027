"""A comparison as a table: every number marked published or measured, and every gap explained."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repro.files import write_text
from repro.report.comparison import SHORTFALL_ALLOWED, Comparison, Line
from repro.report.grid import Grid, csv_text, spread
from repro.runs.implementations import implementation

_PUBLISHED = "published, on COCO"
_TITLES = {
    1: "Table 1: RPN proposals",
    2: "Table 2: Fast R-CNN on fixed proposals",
    3: "Table 3: Faster R-CNN",
    5: "Table 5: sharing features",
    "joint": "Joint training",
    "rpn-ablations": "Further RPN ablations",
    "detection-ablations": "Further detector ablations",
}


def title(comparison: Comparison) -> str:
    context = comparison.context
    return f"{_TITLES.get(comparison.table, comparison.table)}, on {context.data} ({context.profile} profile)"


def as_grid(comparison: Comparison) -> Grid:
    header = ["row", "model", "source", *comparison.metrics, "seeds", "training", "remarks"]
    sections = []
    for line in comparison.lines:
        first, *rest = _sources(comparison, line)
        sections.append(
            [
                [comparison.short(line.row), line.title, *first],
                *(["", "", *cells] for cells in rest),
            ]
        )
    return Grid(
        title(comparison), header, sections, list(_notes(comparison)), range(3, len(header) - 1)
    )


def for_terminal(comparison: Comparison) -> Grid:
    """Fits 80 columns: a row's name gets a line of its own, and the remarks go below the table."""
    sections, remarks, count = [], [], len(comparison.metrics)
    for line in comparison.lines:
        name = comparison.short(line.row)
        sections.append([[f"({name}) {line.title}"]])
        for source, *numbers, _, _, remark in _sources(comparison, line):
            label = "published (COCO)" if remark == _PUBLISHED else source
            sections[-1].append([f" {label}", *(numbers if any(numbers) else [remark])])
            if remark.startswith("measured; "):
                remarks.append(f"({name}) {source}: {remark.removeprefix('measured; ')}")
    header = ["", *comparison.metrics]
    return Grid(
        title(comparison), header, sections, [*remarks, *_notes(comparison)], range(1, count + 1)
    )


def write_tables(comparison: Comparison, folder: Path) -> None:
    grid, context = as_grid(comparison), comparison.context
    write_text(folder / f"{comparison.name}.md", grid.markdown() + _departures(comparison))
    write_text(folder / f"{comparison.name}.tex", grid.latex())
    header = [
        "row",
        "model",
        "source",
        "kind",
        "data",
        "profile",
        "seed",
        *comparison.metrics,
        "train_seconds",
    ]
    write_text(folder / f"{comparison.name}.csv", csv_text(header, _csv_lines(comparison)))
    per_class = [
        [comparison.short(line.row), impl, context.data, seed, name, score]
        for line in comparison.lines
        for impl, cell in line.cells.items()
        for seed, (record, _) in cell.runs.items()
        for name, score in (record.summary.per_class if record.summary else [])
    ]
    if per_class:
        header = ["row", "source", "data", "seed", "class", "AP"]
        write_text(folder / f"{comparison.name}-per-class.csv", csv_text(header, per_class))


def _sources(comparison: Comparison, line: Line) -> Iterator[list[str]]:
    source, published = comparison.published(line)
    if published:
        numbers = [
            f"{published[metric]:.1f}" if metric in published else ""
            for metric in comparison.metrics
        ]
        yield [source, *numbers, "", "", _PUBLISHED]
    for impl, cell in line.cells.items():
        name = implementation(impl).title
        if not cell.runs:
            yield [name, *[""] * (len(comparison.metrics) + 2), cell.absence]
            continue
        seconds = statistics.fmean(record.train_seconds for record, _ in cell.runs.values())
        numbers = [spread(cell.values(metric).values()) for metric in comparison.metrics]
        yield [
            name,
            *numbers,
            str(len(cell.runs)),
            f"{seconds:.0f} s",
            "; ".join(_remarks(comparison, line, impl)),
        ]


def _remarks(comparison: Comparison, line: Line, impl: str) -> Iterator[str]:
    yield "measured"
    if impl != "repro" and (agreement := comparison.agreement(line, impl)):
        verdict = "agrees" if agreement.holds else "DIFFERS"
        yield f"{verdict} (ours {agreement.difference:+.1f}, limit {agreement.allowed:.1f})"
    if (gap := comparison.gap_to_published(line, impl)) is not None:
        yield f"{'reproduced' if gap >= -SHORTFALL_ALLOWED else 'NOT REPRODUCED'} ({gap:+.1f})"
    if line.cells[impl].caveat:
        yield line.cells[impl].caveat


def _notes(comparison: Comparison) -> Iterator[str]:
    context = comparison.context
    records = [
        record
        for line in comparison.lines
        for cell in line.cells.values()
        for record, _ in cell.runs.values()
    ]
    hardware = ", ".join(sorted({record.environment["hardware"] for record in records}))
    yield (
        f"Measured on {context.data}: {context.train_images} training and {context.val_images} validation images, "
        f"recipe {context.recipe}, {context.precision}" + (f", {hardware}." if hardware else ".")
    )
    if scales := sorted({_scale(record.settings) for record in records}):
        yield f"Trained with {'; '.join(scales)}."
    if context.changes:
        yield (
            "Changed settings: "
            + ", ".join(f"{name}={value}" for name, value in context.changes.items())
            + "."
        )
    matching = "AR is by best-pair matching. " * comparison.proposals
    yield f"{matching}± is the standard deviation over seeds. Agreement is judged on {comparison.headline}."
    if comparison.differs():
        yield (
            "Each side draws its own samples, so few seeds or few validation images can differ by chance. More --seeds "
            "measure that noise; `fpn-repro parity` checks whether the two compute the same function."
        )
    if not context.comparable and any(comparison.published(line)[1] for line in comparison.lines):
        yield "Published numbers come from the whole schedule on COCO, so the measured ones do not compare with them."


def _scale(settings: dict[str, Any]) -> str:
    depth, side, train = (
        settings["backbone"]["depth"],
        settings["input"]["short_side"],
        settings["train"],
    )
    return f"ResNet-{depth} at short side {side}, for {train['steps']} steps of {train['batch']} images"


def _departures(comparison: Comparison) -> str:
    lines = [f"- `{name}`: {reason}.\n" for name, reason in comparison.context.departures.items()]
    return "\n## Where the recipe departs from the paper\n\n" + "".join(lines) if lines else ""


def _csv_lines(comparison: Comparison) -> Iterator[list[object]]:
    context, metrics = comparison.context, comparison.metrics
    for line in comparison.lines:
        row, (source, published) = (
            [comparison.short(line.row), line.title],
            comparison.published(line),
        )
        if published:
            yield [
                *row,
                source,
                "published",
                "COCO",
                "full",
                None,
                *map(published.get, metrics),
                None,
            ]
        for impl, cell in line.cells.items():
            setting = [context.data, context.profile]
            if not cell.runs:
                yield [*row, impl, cell.absence, *setting, *[None] * (len(metrics) + 2)]
            for seed, (record, _) in cell.runs.items():
                scores = [cell.values(metric).get(seed) for metric in metrics]
                yield [*row, impl, "measured", *setting, seed, *scores, record.train_seconds]
