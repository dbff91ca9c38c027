"""Claims as plots: a forest plot of one table, and each claim against the budget."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from repro.report import conditions
from repro.report.claim_tables import by_claim, claim_name
from repro.report.claims import Claim, Judgement
from repro.report.comparison import Comparison
from repro.report.pictures import COLOURS
from repro.report.style import cycled, heading, legend_below, panels, plain_log_axis, shortened
from repro.runs.implementations import title_of
from repro.settings.catalog import Catalog

_MARKERS = "os^vP"
_PUBLISHED = "published, on COCO"


def forest(comparison: Comparison, judged: Sequence[Judgement]) -> Figure:
    groups = by_claim(judged)
    impls = list(dict.fromkeys(judgement.impl for judgement in judged))
    height = 1.4 + len(groups) * (0.25 + 0.2 * len(impls))
    figure, [axes] = panels(1, 1, (9, height))
    for position, (claim, group) in enumerate(groups.items()):
        for number, judgement in enumerate(group):
            y = position + 0.7 * ((number + 0.5) / len(group) - 0.5)
            index = impls.index(judgement.impl)
            colour = cycled(COLOURS, index)
            axes.plot(judgement.difference, y, cycled(_MARKERS, index), color=colour)
            if judgement.interval:
                axes.hlines(y, *judgement.interval, color=colour)
            beside = axes.get_yaxis_transform()
            axes.text(1.02, y, judgement.verdict, transform=beside, va="center", color=colour)
        if claim.published is not None:
            axes.plot(claim.published, position, "kD", fillstyle="none")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(groups)), [_described(comparison, claim) for claim in groups])
    axes.set(xlabel="difference in points, with its 95% interval", ylim=(len(groups) - 0.5, -0.5))
    _legend(figure, impls, list(groups))
    heading(figure, conditions.title(comparison), *conditions.training(comparison))
    return figure


def against_budget(
    top: Comparison, by_budget: dict[Claim, list[tuple[int, Judgement]]], title: str
) -> Figure:
    """`top` is the highest rung, and `by_budget` has the images seen for each judgement."""
    points = [point for group in by_budget.values() for point in group]
    impls = list(dict.fromkeys(judgement.impl for _, judgement in points))
    figure, all_axes = panels(len(by_budget), 3, (3.8, 3.2))
    paper = Catalog.load("paper", "full")
    for (claim, group), axes in zip(by_budget.items(), all_axes, strict=True):
        for index, impl in enumerate(impls):
            _draw_rungs(axes, [point for point in group if point[1].impl == impl], index)
        if claim.published is not None:
            train = paper.recipe(claim.row).train
            axes.plot(train.steps * train.batch, claim.published, "kD", fillstyle="none")
        axes.axhline(0, color="black", linewidth=0.8)
        plain_log_axis(axes, "x", base=10)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set(xlabel="training images seen", ylabel="difference in points")
        axes.set_title(_described(top, claim), fontsize="medium")
    _legend(figure, impls, list(by_budget))
    heading(figure, title, *conditions.training(top, with_budget=False), "Bars are 95% intervals.")
    return figure


def _draw_rungs(axes: Axes, points: Sequence[tuple[int, Judgement]], index: int) -> None:
    colour = cycled(COLOURS, index)
    shift = 1.12**index  # so that two implementations' bars do not hide each other
    budgets = [shift * budget for budget, _ in points]
    differences = [judgement.difference for _, judgement in points]
    axes.plot(budgets, differences, marker=cycled(_MARKERS, index), color=colour)
    for budget, judgement in points:
        if judgement.interval:
            axes.vlines(shift * budget, *judgement.interval, color=colour)


def _described(comparison: Comparison, claim: Claim) -> str:
    titles = {line.row: shortened(line.plain_title or line.row) for line in comparison.lines}
    return f"{titles[claim.row]} over {titles[claim.against]}\n{claim_name(comparison, claim)}"


def _legend(figure: Figure, impls: Sequence[str], claims: Sequence[Claim]) -> None:
    entries = [
        (title_of(impl), Line2D([], [], marker=cycled(_MARKERS, at), color=cycled(COLOURS, at)))
        for at, impl in enumerate(impls)
    ]
    if any(claim.published is not None for claim in claims):
        diamond = Line2D([], [], marker="D", color="black", fillstyle="none", linestyle="")
        entries.append((_PUBLISHED, diamond))
    legend_below(figure, entries)
