"""Verdicts on claims as tables, with what a user's row costs beside the row that it names."""

import statistics
from collections.abc import Iterator, Sequence

from repro.report import conditions
from repro.report.claims import Claim, Judgement
from repro.report.comparison import Cell, Comparison
from repro.report.grid import Grid
from repro.runs.implementations import title_of

CSV_HEADER = (
    "row",
    "against",
    "metric",
    "impl",
    "difference",
    "low",
    "high",
    "published",
    "verdict",
)
RESULT_HEADER = ("source", "measured", "95% interval", "verdict")
HOW_JUDGED = (
    "Differences are in points, paired by seed. The interval covers the seeds and the choice of "
    "validation images. A verdict applies to this data and scale only."
)
# By its name in a record: the heading, and what to divide by
_COSTS = {
    "parameters": ("parameters (M)", 1e6),
    "flops": ("GFLOPs", 1e9),
    "latency_seconds": ("latency (ms)", 1e-3),
}


def claim_grids(comparison: Comparison, judged: Sequence[Judgement]) -> dict[str, Grid]:
    """Those that have anything to show, by a name for their labels."""
    of_paper = [judgement for judgement in judged if judgement.claim.published is not None]
    of_user = [judgement for judgement in judged if judgement.claim.published is None]
    grids = {}
    if of_paper:
        grids["claims"] = _verdicts(comparison, of_paper, "The paper's claims")
    if of_user:
        grids["verdicts"] = _verdicts(comparison, of_user, "Each new row against the one it names")
    if costs := _costs(comparison):
        grids["costs"] = costs
    return grids


def claim_name(comparison: Comparison, claim: Claim) -> str:
    return f"{comparison.short(claim.row)} over {comparison.short(claim.against)}, {claim.metric}"


def by_claim(judged: Sequence[Judgement]) -> dict[Claim, list[Judgement]]:
    groups: dict[Claim, list[Judgement]] = {}
    for judgement in judged:
        groups.setdefault(judgement.claim, []).append(judgement)
    return groups


def result_cells(judgement: Judgement) -> list[str]:
    """Under `RESULT_HEADER`."""
    interval = "{:+.1f} to {:+.1f}".format(*judgement.interval) if judgement.interval else "n/a"
    verdict = ", ".join(filter(None, [judgement.verdict, judgement.advice]))
    return [title_of(judgement.impl), f"{judgement.difference:+.1f}", interval, verdict]


def csv_line(comparison: Comparison, judgement: Judgement) -> list[object]:
    """Under `CSV_HEADER`."""
    claim = judgement.claim
    names = [comparison.short(claim.row), comparison.short(claim.against), claim.metric]
    numbers = [judgement.difference, *(judgement.interval or (None, None)), claim.published]
    return [*names, judgement.impl, *numbers, judgement.verdict]


def row_key(comparison: Comparison, claims: Sequence[Claim]) -> str:
    """A sentence that says which model each of the claims' rows is."""
    named = {row for claim in claims for row in (claim.row, claim.against)}
    labels = [comparison.label(line) for line in comparison.lines if line.row in named]
    return f"Rows: {'; '.join(labels)}."


def _verdicts(comparison: Comparison, judged: Sequence[Judgement], subject: str) -> Grid:
    groups = by_claim(judged)
    has_published = judged[0].claim.published is not None
    header = ["claim", *(["paper"] if has_published else []), *RESULT_HEADER]
    sections = []
    for claim, group in groups.items():
        opening = [claim_name(comparison, claim)]
        if has_published:
            opening.append(f"{claim.published:+.1f}")
        section = [[""] * len(opening) + result_cells(judgement) for judgement in group]
        section[0][: len(opening)] = opening
        sections.append(section)
    if len(sections) == len(judged):  # lines that stand alone need no rule between them
        sections = [[line for section in sections for line in section]]

    numbers = [header.index(name) for name in header if name in ("paper", *RESULT_HEADER[1:3])]
    title = f"{subject}, {conditions.where(comparison)}"
    return Grid(title, header, sections, list(_notes(comparison, judged)), numbers)


def _notes(comparison: Comparison, judged: Sequence[Judgement]) -> Iterator[str]:
    claims = list(by_claim(judged))
    yield row_key(comparison, claims)
    for claim in claims:
        if claim.remark:
            yield f"{claim_name(comparison, claim)}: {claim.remark}."
    seeds = " or ".join(map(str, sorted({judgement.seeds for judgement in judged})))
    yield f"Seeds: {seeds}. Validation images: {comparison.setup.val_images}."
    yield from conditions.training(comparison)
    yield from conditions.changed_settings(comparison)
    yield HOW_JUDGED


def _costs(comparison: Comparison) -> Grid | None:
    rivals = [(line.row, line.against) for line in comparison.lines if line.against]
    compared = {row for pair in rivals for row in pair}
    lines = [
        [comparison.label(line), title_of(impl), *(_cost(cell, name) for name in _COSTS)]
        for line in comparison.lines
        for impl, cell in line.cells.items()
        if line.row in compared and any(run.record.cost for run in cell.runs.values())
    ]
    if not lines:
        return None
    header = ["row", "source", *(heading for heading, _ in _COSTS.values())]
    note = "FLOPs and latency are of one prediction. The rows took turns on the same image."
    title = f"What the rows cost, {conditions.where(comparison)}"
    return Grid(title, header, [lines], [note], range(2, len(header)))


def _cost(cell: Cell, name: str) -> str:
    values = [run.record.cost[name] for run in cell.runs.values() if name in run.record.cost]
    _, unit = _COSTS[name]
    return f"{statistics.median(values) / unit:.2f}" if values else "n/a"
