"""Do the paper's claims come to hold with more training? One table at growing budgets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from repro.errors import InputError
from repro.harness.reproduce import reproduce
from repro.report.comparison import Comparison
from repro.runs.feature_folder import FeatureFolder
from repro.runs.planner import Planner
from repro.runs.progress import messages
from repro.settings.request import Request

_MOST_RUNGS = 20
_USUAL_FACTORS = (0.25, 1, 4)  # of the profile's steps


class Ladder(NamedTuple):
    out: Path
    rungs: dict[int | str, list[Comparison]]  # by table, from the lowest budget up
    failures: list[str]


def climb(
    request: Request,
    rows: Sequence[str],
    steps: Sequence[str],
    impls: Sequence[str],
    baseline_rows: Sequence[str],
    seeds: int,
) -> Ladder:
    """The first of `impls` runs everything. The others run `baseline_rows` on the lowest rung."""
    if not impls:
        raise InputError("--impl names no implementation.")
    rungs = _checked_steps(steps)
    planner = Planner(request, rows)
    if not rungs:
        usual = planner.recipe(rows[0]).train.steps
        rungs = sorted({max(1, round(factor * usual)) for factor in _USUAL_FACTORS})
    out = planner.out if request.out else planner.out.with_name(f"{planner.out.name}-ladder")

    ladder = Ladder(out, {}, [])
    try:
        for number, rung_steps in enumerate(rungs, start=1):
            messages.print(f"\nRung {number} of {len(rungs)}: {rung_steps} steps.")
            overrides = [*request.overrides, f"train.steps={rung_steps}"]
            folder = out / f"steps-{rung_steps}"
            rung = replace(request, overrides=overrides, out=folder, ladder=out)
            if number == 1 and impls[1:] and baseline_rows:
                ladder.failures.extend(reproduce(rung, baseline_rows, impls[1:], seeds).failures)
            result = reproduce(rung, rows, impls[:1], seeds)
            ladder.failures.extend(result.failures)
            for table in result.comparisons:
                ladder.rungs.setdefault(table.table, []).append(table)
    finally:
        FeatureFolder(request, out, planner.dataset).close()
    return ladder


def _checked_steps(steps: Sequence[str]) -> list[int]:
    are_counts = all(text.isdecimal() and 0 < float(text) <= 1e9 for text in steps)
    if not are_counts or len(steps) > _MOST_RUNGS:
        raise InputError(
            f"--steps takes up to {_MOST_RUNGS} whole numbers above 0, such as 150,600,2400."
        )
    return sorted({int(text) for text in steps})
