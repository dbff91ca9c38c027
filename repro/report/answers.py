"""The three answers that a report opens with."""

import math
from collections.abc import Iterator, Sequence

from repro.errors import listing
from repro.report.comparison import SHORTFALL_ALLOWED, Comparison, Line
from repro.runs.implementations import IMPLEMENTATIONS

Lines = Sequence[tuple[Comparison, Line]]


def distinct_lines(tables: Sequence[Comparison]) -> Lines:
    """Tables 2, 3 and 5 share a row, whose runs must count once."""
    by_runs: dict[frozenset[object], tuple[Comparison, Line]] = {}
    for table in tables:
        for line in table.lines:
            by_runs.setdefault(line.folders, (table, line))
    return list(by_runs.values())


def agreement(lines: Lines) -> Iterator[str]:
    judged = [
        (table, line, one) for table, line in lines if (one := table.agreement(line, "mmdet"))
    ]
    apart = [
        f"{line.row} on {table.context.data} ({one.difference:+.1f})"
        for table, line, one in judged
        if not one.holds
    ]
    if apart:
        yield f"In {len(judged) - len(apart)} of {len(judged)} rows. Ours differs from MMDetection in {listing(apart)}."
    elif judged:
        gap = max(abs(one.difference) for *_, one in judged)
        rows = f"all {len(judged)} rows" if judged[1:] else "the one row"
        yield f"Yes, in {rows} that both ran. The widest gap is {gap:.1f} points."
    else:
        yield "No row has been trained on both sides."


def distance(lines: Lines) -> Iterator[str]:
    comparable = False
    for impl, side in IMPLEMENTATIONS.items():
        if gaps := [
            gap for table, line in lines if (gap := table.gap_to_published(line, impl)) is not None
        ]:
            comparable, reached = True, sum(gap >= -SHORTFALL_ALLOWED for gap in gaps)
            span = f"from {min(gaps):+.1f} to {max(gaps):+.1f} points"
            yield f"For {side.title}: {reached} of {len(gaps)} rows reproduced, {span}."
    if not comparable:
        yield "Not known: no run here is the whole schedule on all of COCO. Published numbers are only quoted."


def speed(lines: Lines) -> Iterator[str]:
    pairs = [
        (ours, line.cells["mmdet"].runs[seed][0])
        for _, line in lines
        for seed, (ours, _) in line.cells["repro"].runs.items()
        if seed in line.cells["mmdet"].runs
    ]
    pairs = [pair for pair in pairs if len({one.environment["hardware"] for one in pair}) == 1]
    ours, theirs = (math.fsum(pair[side].train_seconds for pair in pairs) for side in (0, 1))
    if ours:
        yield (
            f"The runs that both sides did on like hardware trained in {ours:,.1f} s on ours and {theirs:,.1f} s on "
            f"MMDetection, {theirs / ours:.2f} times as long."
        )
