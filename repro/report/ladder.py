"""One table at growing budgets: how each claim moves with more training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

from repro.files import write_text
from repro.report import claim_tables, conditions
from repro.report.claims import Claim, Judgement, judgements
from repro.report.comparison import Comparison
from repro.report.grid import Grid, csv_text
from repro.settings.changes import flattened
lazy from repro.report.claim_plots import against_budget
lazy from repro.report.style import save, styled

_BUDGET = ("train.steps", "train.batch", "train.epochs")


def write_ladder(rungs: Sequence[Comparison], folder: Path) -> Grid:
    """Writes tableN-ladder.csv, .md, .png and .pdf, and returns the grid for the terminal."""
    rungs = _in_order(rungs)
    name = f"{rungs[-1].name}-ladder"
    header = ["images_seen", *claim_tables.CSV_HEADER, "seeds"]
    lines = [
        [rung.images_seen, *claim_tables.csv_line(rung, judgement), judgement.seeds]
        for rung in rungs
        for judgement in judgements(rung)
    ]
    write_text(folder / f"{name}.csv", csv_text(header, lines))
    grid = ladder_grid(rungs)
    write_text(folder / f"{name}.md", grid.markdown())
    if figure := draw_ladder(rungs):
        save(figure, folder / f"{name}.png")
    return grid


def ladder_grid(rungs: Sequence[Comparison]) -> Grid:
    """`rungs` go from the lowest budget up."""
    top, by_budget = rungs[-1], _by_budget(rungs)
    sections = []
    for claim, points in by_budget.items():
        published = "" if claim.published is None else f"{claim.published:+.1f}"
        section = [
            ["", "", f"{budget:,}", *claim_tables.result_cells(judgement)]
            for budget, judgement in points
        ]
        section[0][:2] = claim_tables.claim_name(top, claim), published
        sections.append(section)
    header = ["claim", "paper", "images", *claim_tables.RESULT_HEADER]
    if not sections:
        return Grid(_title(top), header, [], ["No claim has runs of both its rows."])
    notes = [
        claim_tables.row_key(top, list(by_budget)),
        "Images are those seen in training, which is the steps times the batch. Validation images: "
        f"{top.setup.val_images}.",
        *conditions.training(top, with_budget=False),
        *conditions.changed_settings(top, without=("train.steps", "train.epochs")),
        claim_tables.HOW_JUDGED,
    ]
    return Grid(_title(top), header, sections, notes, (1, 2, 4, 5))


def draw_ladder(rungs: Sequence[Comparison]) -> Figure | None:
    """`rungs` go from the lowest budget up."""
    by_budget = _by_budget(rungs)
    with styled():
        return against_budget(rungs[-1], by_budget, _title(rungs[-1])) if by_budget else None


def find_ladders(tables: Sequence[Comparison]) -> list[list[Comparison]]:
    """The groups of tables that have claims and differ by budget alone."""
    ladders: list[list[Comparison]] = []
    for table in _in_order([table for table in tables if judgements(table)]):
        for rungs in ladders:
            if all(_differ_by_budget_alone(table, rung) for rung in rungs):
                rungs.append(table)
                break
        else:
            ladders.append([table])
    return [rungs for rungs in ladders if len(rungs) > 1]


def _differ_by_budget_alone(table: Comparison, other: Comparison) -> bool:
    facts, other_facts = _all_but_the_budget(table), _all_but_the_budget(other)
    alike = all(facts[name] == other_facts[name] for name in facts.keys() & other_facts.keys())
    return alike and table.images_seen != other.images_seen


def _all_but_the_budget(table: Comparison) -> dict[tuple[str, str], Any]:
    """A rung may lack a row or an implementation, so each has an entry of its own."""
    setup = table.setup
    shared = setup.base_recipe, setup.profile, setup.data_fingerprint, setup.precision
    kind_of_device = setup.device.partition(":")[0]
    facts: dict[tuple[str, str], Any] = {
        ("table", ""): (table.table, shared, kind_of_device, _without_budget(setup.changes))
    }
    for line in table.lines:
        for impl, cell in line.cells.items():
            for record, _ in cell.runs.values():
                sections = {name: part for name, part in record.settings.items() if name != "task"}
                facts["row", line.row] = _without_budget(flattened(sections))
                facts["code", impl] = cell.code
    return facts


def _without_budget(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _BUDGET}


def _in_order(rungs: Sequence[Comparison]) -> list[Comparison]:
    return sorted(rungs, key=lambda rung: rung.images_seen)


def _by_budget(rungs: Sequence[Comparison]) -> dict[Claim, list[tuple[int, Judgement]]]:
    points: dict[Claim, list[tuple[int, Judgement]]] = {}
    for rung in rungs:
        for judgement in judgements(rung):
            points.setdefault(judgement.claim, []).append((rung.images_seen, judgement))
    return points


def _title(top: Comparison) -> str:
    return f"{conditions.subject(top)} at growing budgets, {conditions.where(top)}"
