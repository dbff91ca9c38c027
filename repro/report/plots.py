"""All of a comparison's plots, and those that show its final scores."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from repro.metrics.recall import IOU_THRESHOLDS, PROPOSAL_COUNTS
from repro.report import conditions, size_plots, training_plots
from repro.report.claim_plots import forest
from repro.report.claims import judgements
from repro.report.comparison import Comparison
from repro.report.pictures import COLOURS
from repro.report.series import Series, add_legend, all_series
from repro.report.style import cycled, heading, legend_below, panels, plain_log_axis, save, styled

_BANDS = "Lines are means over the seeds, and bands go from the lowest seed to the highest."
_WITHOUT_BANDS = {
    "scores": "Bars are means over the seeds, with their standard deviation.",
    "levels": "Which level's proposals find the objects of each size, as the mean over the seeds.",
}


def write_plots(comparison: Comparison, folder: Path) -> list[Path]:
    figures = {
        folder / f"{comparison.name}-{name}.png": figure
        for name, figure in draw_plots(comparison).items()
    }
    for file, figure in figures.items():
        save(figure, file)
    return list(figures)


def draw_plots(comparison: Comparison) -> dict[str, Figure]:
    """Those that the stored runs have the data for, by the end of their file's name."""
    drawn = all_series(comparison)
    if not drawn:
        return {}
    with styled():
        candidates = {
            "scores": _scores(comparison, drawn),
            "curves": training_plots.score_and_loss(comparison, drawn),
            **(_of_proposals(drawn) if comparison.proposals else _of_detections(drawn)),
            "losses": training_plots.losses(drawn),
        }
        figures = {name: figure for name, figure in candidates.items() if figure}
        title = f"{conditions.title(comparison)}, measured"
        for name, figure in figures.items():
            heading(figure, title, _WITHOUT_BANDS.get(name, _BANDS))
        if judged := judgements(comparison):
            figures["claims"] = forest(comparison, judged)
    return figures


def _of_proposals(drawn: Sequence[Series]) -> dict[str, Figure | None]:
    recall = {"recall_by_iou": "recall of 1000 proposals"}
    by_count = _curves(drawn, "proposals per image", PROPOSAL_COUNTS, {"recall_by_count": "AR"})
    [axes] = by_count.axes
    plain_log_axis(axes, "x")
    axes.set_xticks(PROPOSAL_COUNTS, map(str, PROPOSAL_COUNTS))
    return {
        "recall-by-iou": _curves(drawn, "IoU", IOU_THRESHOLDS.tolist(), recall),
        "recall-by-count": by_count,
        "recall-by-size": size_plots.recall_by_size(drawn),
        "levels": size_plots.recall_by_level(drawn),
    }


def _of_detections(drawn: Sequence[Series]) -> dict[str, Figure | None]:
    precisions = {
        "precision_at_50": "precision at IoU 0.5",
        "precision_at_75": "precision at IoU 0.75",
    }
    recall_steps = np.linspace(0, 100, 101).tolist()
    return {"precision-recall": _curves(drawn, "recall", recall_steps, precisions)}


def _scores(comparison: Comparison, drawn: Sequence[Series]) -> Figure:
    rows = list(dict.fromkeys(series.row for series in drawn))
    sources = list(dict.fromkeys(series.source for series in drawn))
    thickness = 0.8 / len(sources)
    figure, all_axes = panels(2, 2, (5.5, 1.3 + 0.25 * len(rows) * max(2, len(sources))))
    for metric, axes in zip(comparison.metrics[:2], all_axes, strict=True):
        for series in drawn:
            if not (scores := list(series.cell.values(metric).values())):
                continue
            number = sources.index(series.source)
            colour = cycled(COLOURS, number)
            y = rows.index(series.row) - 0.4 + (number + 0.5) * thickness
            mean = statistics.fmean(scores)
            deviation = statistics.stdev(scores) if len(scores) > 1 else None
            axes.barh(y, mean, thickness, xerr=deviation, color=colour)
            # In a column beside the panel, where no short bar or error bar hides the number.
            beside = axes.get_yaxis_transform()
            axes.text(1.02, y, f"{mean:.1f}", transform=beside, va="center", color=colour)
        axes.set_yticks(range(len(rows)), rows)
        axes.set(xlabel=metric, ylim=(len(rows) - 0.5, -0.5))
        axes.grid(visible=False, axis="y")
    all_axes[-1].tick_params(labelleft=False)
    patches = [Patch(color=cycled(COLOURS, number)) for number in range(len(sources))]
    legend_below(figure, list(zip(sources, patches, strict=True)))
    return figure


def _curves(
    drawn: Sequence[Series], x_label: str, steps: Sequence[float], y_labels: dict[str, str]
) -> Figure:
    """A panel for each of the summaries' curves that `y_labels` names."""
    figure, all_axes = panels(len(y_labels), 2, (5.5, 4.6))
    for (name, y_label), axes in zip(y_labels.items(), all_axes, strict=True):
        for series in drawn:
            stored = [summary.curves[name] for summary in series.cell.summaries.values()]
            series.draw(axes, [(steps, curve) for curve in stored if curve])  # empty: no objects
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
    add_legend(figure, drawn)
    return figure
