"""A comparison as a table: every number marked published or measured, and every gap explained."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from repro.errors import listing
from repro.files import write_text
from repro.report import claim_tables, conditions
from repro.report.claims import judgements
from repro.report.comparison import SHORTFALL_ALLOWED, Cell, Comparison, Line
from repro.report.conditions import title
from repro.report.grid import Grid, Grids, csv_text, spread
from repro.report.latex import latex
from repro.runs.implementations import title_of

_PUBLISHED = "published, on COCO"
_SHOWN_AS_ZERO = 0.05  # points


def as_grid(comparison: Comparison) -> Grid:
    header = ["row", "model", "source", *comparison.metrics, "seeds", "remarks"]
    sections = []
    for line in _shown_lines(comparison):
        section = [
            ["", "", source.name, *source.numbers, source.seeds, "; ".join(source.remarks)]
            for source in _sources(comparison, line)
        ]
        section[0][:2] = comparison.short(line.row), line.title
        sections.append(section)
    notes = list(_notes(comparison))
    return Grid(title(comparison), header, sections, notes, range(3, len(header) - 1))


def for_terminal(comparison: Comparison) -> Grids:
    """The scores, and then the claims."""
    of_claims = claim_tables.claim_grids(comparison, judgements(comparison))
    return Grids([_narrow_grid(comparison), *of_claims.values()])


def _narrow_grid(comparison: Comparison) -> Grid:
    """Fits 80 columns: a row's name gets a line of its own, and the remarks go below the table."""
    sections, notes = [], []
    for line in _shown_lines(comparison):
        row = comparison.short(line.row)
        section = [[f"({row}) {line.title}"]]
        for source in _sources(comparison, line):
            kind, *remarks = source.remarks
            name = "published (COCO)" if kind == _PUBLISHED else source.name
            numbers = source.numbers if any(source.numbers) else [kind, *source.numbers[1:]]
            section.append([f" {name}", *numbers])
            if remarks:
                notes.append(f"({row}) {source.name}: {'; '.join(remarks).rstrip('.')}.")
        sections.append(section)
    header = ["", *comparison.metrics]
    if counts := {len(cell.runs) for line in comparison.lines for cell in line.cells.values()} - {
        0
    }:
        notes.append(f"Seeds: {' or '.join(map(str, sorted(counts)))}.")
    notes += _notes(comparison)
    return Grid(title(comparison), header, sections, notes, range(1, len(header)))


def write_tables(comparison: Comparison, folder: Path) -> None:
    name, judged = comparison.name, judgements(comparison)
    of_claims = claim_tables.claim_grids(comparison, judged)
    markdown = [as_grid(comparison).markdown()]
    markdown += ["#" + grid.markdown() for grid in of_claims.values()]  # one level down
    write_text(folder / f"{name}.md", "\n".join(markdown) + _departures(comparison))

    for_paper = [latex(_narrow_grid(comparison), name)]
    for_paper += [latex(grid, f"{name}-{kind}") for kind, grid in of_claims.items()]
    write_text(folder / f"{name}.tex", "\n".join(for_paper))

    claim_lines = [claim_tables.csv_line(comparison, judgement) for judgement in judged]
    write_text(folder / f"{name}-claims.csv", csv_text(claim_tables.CSV_HEADER, claim_lines))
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


def _shown_lines(comparison: Comparison) -> list[Line]:
    return [line for line in comparison.lines if any(cell.is_shown for cell in line.cells.values())]


def _sources(comparison: Comparison, line: Line) -> Iterator[_Source]:
    metrics = comparison.metrics
    if published := comparison.published(line):
        scores = published.scores
        numbers = [f"{scores[metric]:.1f}" if metric in scores else "" for metric in metrics]
        yield _Source(published.source, numbers, "", [_PUBLISHED])
    for impl, cell in line.cells.items():
        name = title_of(impl)
        if cell.runs:
            numbers = [spread(cell.values(metric).values()) for metric in metrics]
            remarks = ["measured", *_verdicts(comparison, line, impl), *cell.remarks]
            if at_zero := _classes_at_zero(cell):
                remarks.append(f"scores zero on {listing(at_zero)}")
            yield _Source(name, numbers, str(len(cell.runs)), remarks)
        elif cell.is_shown:
            yield _Source(name, [""] * len(metrics), "", [cell.absence, *cell.remarks])


def _classes_at_zero(cell: Cell) -> list[str]:
    """Those that have objects, and that any seed fails on altogether."""
    names = []
    for summary in cell.summaries.values():
        names += summary.missed_classes
        names += [name for name, ap in summary.per_class if ap is not None and ap < _SHOWN_AS_ZERO]
    return list(dict.fromkeys(names))


def _verdicts(comparison: Comparison, line: Line, impl: str) -> Iterator[str]:
    if agreement := comparison.agreement(line, impl):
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
    records = comparison.records
    hardware = sorted({record.environment["hardware"] for record in records})
    circumstances = ", ".join([f"recipe {setup.recipe}", setup.precision, *hardware])
    yield (
        f"Measured on {setup.data}: {setup.train_images} training and {setup.val_images} "
        f"validation images, {circumstances}."
    )
    yield from conditions.training(comparison)
    yield from conditions.changed_settings(comparison)
    yield from sorted({record.summary.caps for record in records if record.summary} - {""})
    if comparison.proposals:
        yield "AR is by best-pair matching."
    yield "± is the standard deviation over seeds."
    if any(comparison.agreement(line, impl) for line in comparison.lines for impl in line.cells):
        yield (
            f"Agreement is judged on {comparison.headline}, by a 95% interval over seeds and "
            "validation images."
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
