"""The answers that a report opens with. Speed is not among them: only `throughput` measures it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from repro.errors import listing
from repro.report.comparison import SHORTFALL_ALLOWED, Comparison, Line
from repro.runs.implementations import IMPLEMENTATIONS

type Lines = Sequence[tuple[Comparison, Line]]


def distinct_lines(tables: Sequence[Comparison]) -> Lines:
    """Tables 2, 3 and 5 share a row, whose runs must count once."""
    by_runs: dict[frozenset[object], tuple[Comparison, Line]] = {}
    for table in tables:
        for line in table.lines:
            by_runs.setdefault(frozenset(run.folder for run in line.runs), (table, line))
    return list(by_runs.values())


def agreement(lines: Lines) -> Iterator[str]:
    rows_by_verdict: dict[str, list[str]] = defaultdict(list)
    for table, line in lines:
        if judged := table.agreement(line, "mmdet"):
            row = f"{line.row} on {table.setup.data} ({judged.difference:+.1f})"
            rows_by_verdict[judged.verdict].append(row)
    if not rows_by_verdict:
        yield "No row has been trained in both implementations."
    openings = {
        "DIFFERS": "They differ in",
        "agrees": "They agree in",
        "unclear": "It is unclear in",
    }
    for verdict, opening in openings.items():
        if rows := rows_by_verdict.get(verdict):
            yield f"{opening} {listing(rows)}."


def distance(lines: Lines) -> Iterator[str]:
    is_known = False
    for impl, known in IMPLEMENTATIONS.items():
        all_gaps = (table.gap_to_published(line, impl) for table, line in lines)
        if gaps := [gap for gap in all_gaps if gap is not None]:
            is_known = True
            reached = sum(gap >= -SHORTFALL_ALLOWED for gap in gaps)
            span = f"from {min(gaps):+.1f} to {max(gaps):+.1f} points"
            yield f"For {known.title}: {reached} of {len(gaps)} rows reproduced, {span}."
    if not is_known:
        yield (
            "Not known: no run here is the whole schedule on all of COCO. Published numbers are "
            "only quoted."
        )
