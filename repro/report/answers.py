"""The answers that a report opens with. Speed is not among them: only `throughput` measures it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from repro.errors import listing
from repro.report import conditions
from repro.report.claims import judgements
from repro.report.comparison import SHORTFALL_ALLOWED, Comparison, Line
from repro.runs.implementations import title_of

type Lines = Sequence[tuple[Comparison, Line]]


def distinct_lines(tables: Sequence[Comparison]) -> Lines:
    """Tables 2, 3 and 5 share a row, whose runs must count once."""
    by_runs: dict[frozenset[object], tuple[Comparison, Line]] = {}
    for table in tables:
        for line in table.lines:
            by_runs.setdefault(frozenset(run.folder for run in line.runs), (table, line))
    return list(by_runs.values())


def claims(tables: Sequence[Comparison]) -> Iterator[str]:
    """A sentence for each table, from its first implementation that has run a claim's rows."""
    for table in sorted(tables, key=lambda table: -table.images_seen):
        judged = [found for found in judgements(table) if found.claim.published is not None]
        if not judged:
            continue
        impl = min((found.impl for found in judged), key=table.implementations.index)
        judged = [found for found in judged if found.impl == impl]
        counts = Counter(found.verdict for found in judged)
        tally = ", ".join(f"{name} {counts[name]}" for name in ("holds", "reversed", "unclear"))
        scale = f"{conditions.where(table)}, after {table.images_seen:,} training images"
        yield f"Table {table.table} {scale}, by {title_of(impl)}: {tally}."


def agreement(lines: Lines) -> Iterator[str]:
    rows_by_verdict: dict[str, list[str]] = defaultdict(list)
    for table, line in lines:
        for impl in line.cells:
            if judged := table.agreement(line, impl):
                gap = f"{judged.difference:+.1f} against {title_of(impl)}"
                rows_by_verdict[judged.verdict].append(f"{line.row} on {table.setup.data} ({gap})")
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
    for impl in dict.fromkeys(impl for _, line in lines for impl in line.cells):
        having = [(table, line) for table, line in lines if impl in line.cells]
        all_gaps = (table.gap_to_published(line, impl) for table, line in having)
        if gaps := [gap for gap in all_gaps if gap is not None]:
            is_known = True
            reached = sum(gap >= -SHORTFALL_ALLOWED for gap in gaps)
            span = f"from {min(gaps):+.1f} to {max(gaps):+.1f} points"
            yield f"For {title_of(impl)}: {reached} of {len(gaps)} rows reproduced, {span}."
    if not is_known:
        yield (
            "Not known: no run here is the whole schedule on all of COCO. Published numbers are "
            "only quoted."
        )
