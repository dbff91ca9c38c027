"""A comparison as a table: every number marked published or measured, and every gap explained."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from repro.files import write_text
from repro.report.comparison import SHORTFALL_ALLOWED, Comparison, Line
from repro.report.grid import Grid, csv_text, spread
from repro.runs.implementations import implementation
from repro.settings.changes import differences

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
    setup = comparison.setup
    name = _TITLES.get(comparison.table, comparison.table)
    return f"{name}, on {setup.data} ({setup.profile} profile)"


def as_grid(comparison: Comparison) -> Grid:
    header = ["row", "model", "source", *comparison.metrics, "seeds", "remarks"]
    sections = []
    for line in comparison.lines:
        section = [
            ["", "", source.name, *source.numbers, source.seeds, "; ".join(source.remarks)]
            for source in _sources(comparison, line)
        ]
        section[0][:2] = comparison.short(line.row), line.title
        sections.append(section)
    notes = list(_notes(comparison))
    return Grid(title(comparison), header, sections, notes, range(3, len(header) - 1))


def for_terminal(comparison: Comparison) -> Grid:
    """Fits 80 columns: a row's name gets a line of its own, and the remarks go below the table."""
    sections, notes = [], []
    for line in comparison.lines:
        row = comparison.short(line.row)
        section = [[f"({row}) {line.title}"]]
        for source in _sources(comparison, line):
            kind, *remarks = source.remarks
            name = "published (COCO)" if kind == _PUBLISHED else source.name
            section.append([f" {name}", *(source.numbers if any(source.numbers) else [kind])])
            if remarks:
                notes.append(f"({row}) {source.name}: {'; '.join(remarks)}")
        sections.append(section)
    header = ["", *comparison.metrics]
    notes += _notes(comparison)
    return Grid(title(comparison), header, sections, notes, range(1, len(header)))


def write_tables(comparison: Comparison, folder: Path) -> None:
    grid, name = as_grid(comparison), comparison.name
    write_text(folder / f"{name}.md", grid.markdown() + _departures(comparison))
    write_text(folder / f"{name}.tex", grid.latex())
    header = ["row", "model", "source", "kind", "data", "profile", "seed", *comparison.metrics]
    header += ["train_seconds", "run"]
    write_text(folder / f"{name}.csv", csv_text(header, _csv_lines(comparison)))
    if not comparison.proposals:
        header = ["row", "source", "data", "seed", "class", "AP"]
        write_text(folder / f"{name}-per-class.csv", csv_text(header, _class_lines(comparison)))


class _Source(NamedTuple):
    """A publication or an implementation, as one line under a row."""

    name: str
    numbers: list[str]
    seeds: str
    remarks: list[str]  # the first says what kind of number it is, or why there is none


def _sources(comparison: Comparison, line: Line) -> Iterator[_Source]:
    metrics = comparison.metrics
    if published := comparison.published(line):
        scores = published.scores
        numbers = [f"{scores[metric]:.1f}" if metric in scores else "" for metric in metrics]
        yield _Source(published.source, numbers, "", [_PUBLISHED])
    for impl, cell in line.cells.items():
        name = implementation(impl).title
        if cell.runs:
            numbers = [spread(cell.values(metric).values()) for metric in metrics]
            remarks = ["measured", *_verdicts(comparison, line, impl), *cell.remarks]
            yield _Source(name, numbers, str(len(cell.runs)), remarks)
        else:
            yield _Source(name, [""] * len(metrics), "", [cell.absence])


def _verdicts(comparison: Comparison, line: Line, impl: str) -> Iterator[str]:
    if impl != "repro" and (agreement := comparison.agreement(line, impl)):
        details = [f"ours {agreement.difference:+.1f}"]
        if agreement.interval:
            low, high = agreement.interval
            details.append(f"{low:+.1f} to {high:+.1f}, margin {line.margin:g}")
        if agreement.advice:
            details.append(agreement.advice)
        yield f"{agreement.verdict} ({', '.join(details)})"
    gap = comparison.gap_to_published(line, impl)
    if gap is not None:
        yield f"{'reproduced' if gap >= -SHORTFALL_ALLOWED else 'NOT REPRODUCED'} ({gap:+.1f})"


def _notes(comparison: Comparison) -> Iterator[str]:
    setup = comparison.setup
    records = [run.record for line in comparison.lines for run in line.runs]
    hardware = sorted({record.environment["hardware"] for record in records})
    conditions = ", ".join([f"recipe {setup.recipe}", setup.precision, *hardware])
    yield (
        f"Measured on {setup.data}: {setup.train_images} training and {setup.val_images} "
        f"validation images, {conditions}."
    )
    if scales := sorted({_scale(record.settings) for record in records}):
        yield f"Trained with {'; '.join(scales)}."
    changes = [f"{name}={value}" for name, value in setup.changes.items()]
    for line in comparison.lines:
        of_row = differences(line.changes, setup.changes)
        changes += [f"{name}={of_row[name]} in row {line.row}" for name in of_row]
    if changes:
        yield f"Changed settings: {', '.join(changes)}."
    yield from sorted({record.summary.caps for record in records if record.summary} - {""})
    if comparison.proposals:
        yield "AR is by best-pair matching."
    yield (
        f"± is the standard deviation over seeds. Agreement is judged on {comparison.headline}, "
        "by a 95% interval over seeds and validation images."
    )
    if comparison.differs():
        yield "`fpn-repro parity` finds the first stage at which the two compute something else."
    if comparison.runs_elsewhere:
        yield (
            f"{comparison.runs_elsewhere} runs of other code, or of other definitions of these "
            "rows, are not shown here. The report has them in a table of their own."
        )
    if any(not line.is_the_papers for line in comparison.lines):
        yield "A row whose model was changed has no published numbers beside it."
    if any(
        line.runs and comparison.published(line) and not line.comparable
        for line in comparison.lines
    ):
        yield (
            "Published numbers come from the whole schedule on COCO, so the measured ones do not "
            "compare with them."
        )


def _scale(settings: dict[str, Any]) -> str:
    model = (
        f"ResNet-{settings['backbone']['depth']} at short side {settings['input']['short_side']}"
    )
    return f"{model}, for {settings['train']['steps']} steps of {settings['train']['batch']} images"


def _departures(comparison: Comparison) -> str:
    lines = [f"- `{name}`: {reason}.\n" for name, reason in comparison.setup.departures.items()]
    return "\n## Where the recipe departs from the paper\n\n" + "".join(lines) if lines else ""


def _csv_lines(comparison: Comparison) -> Iterator[list[object]]:
    metrics = comparison.metrics
    where = [comparison.setup.data, comparison.setup.profile]
    for line in comparison.lines:
        row = [comparison.short(line.row), line.title]
        if published := comparison.published(line):
            scores = [published.scores.get(metric) for metric in metrics]
            yield [*row, published.source, "published", "COCO", "full", None, *scores, None, None]
        for impl, cell in line.cells.items():
            if not cell.runs:
                yield [*row, impl, cell.absence, *where, *[None] * (len(metrics) + 3)]
            for seed, (record, _) in cell.runs.items():
                scores = [cell.values(metric).get(seed) for metric in metrics]
                run = [record.train_seconds, record.name]
                yield [*row, impl, "measured", *where, seed, *scores, *run]


def _class_lines(comparison: Comparison) -> Iterator[list[object]]:
    for line in comparison.lines:
        for impl, cell in line.cells.items():
            for seed, summary in cell.summaries.items():
                run = [comparison.short(line.row), impl, comparison.setup.data, seed]
                yield from ([*run, name, score] for name, score in summary.per_class)
