"""How the runs went: score and loss against the step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from repro.backend.run_files import VALIDATION
from repro.report.comparison import Comparison
from repro.report.series import Curve, Series, add_legend
from repro.report.style import panels
from repro.runs.record import read_log

_LOSS_POINTS = 60  # per curve, each the mean of its steps


def score_and_loss(comparison: Comparison, all_series: Sequence[Series]) -> Figure | None:
    """None if no run has a log of its validations."""
    metric, image_counts = comparison.headline, set()
    figure, (score_axes, loss_axes) = panels(2, 2, (5.5, 4.4))
    for series in all_series:
        curves: list[Curve] = []
        for _, folder in series.cell.runs.values():
            log = [entry for entry in read_log(folder, VALIDATION) if entry.get(metric) is not None]
            image_counts |= {entry["images"] for entry in log}
            curves.append(([entry["step"] for entry in log], [entry[metric] for entry in log]))
        series.draw(score_axes, curves, marker=".")
        series.draw(loss_axes, _loss_curves(series))
    if not image_counts:
        return None

    total = comparison.setup.val_images
    counts = " or ".join(map(str, sorted(image_counts)))
    images = f"all {total}" if image_counts == {total} else f"{counts} of the {total}"
    score_axes.set(xlabel="step", ylabel=f"{metric} on {images} validation images", ylim=(0, None))
    loss_axes.set(xlabel="step", ylabel="training loss", ylim=(0, None))
    add_legend(figure, all_series)
    return figure


def losses(all_series: Sequence[Series]) -> Figure | None:
    """A panel for each row, which shows whether the implementations follow each other."""
    logged = [(series, curves) for series in all_series if (curves := _loss_curves(series))]
    rows = list(dict.fromkeys(series.row for series, _ in logged))
    if not rows:
        return None
    figure, all_axes = panels(len(rows), 3, (3.8, 3))
    for series, curves in logged:
        series.draw(all_axes[rows.index(series.row)], curves)
    for row, axes in zip(rows, all_axes, strict=True):
        axes.set(title=row, xlabel="step", ylabel="loss", ylim=(0, None))
    add_legend(figure, [series for series, _ in logged])
    return figure


def _loss_curves(series: Series) -> list[Curve]:
    curves = (_loss_curve(folder) for _, folder in series.cell.runs.values())
    return [curve for curve in curves if curve]


def _loss_curve(folder: Path) -> Curve | None:
    totals = [(entry["step"], sum(entry["losses"].values())) for entry in read_log(folder)]
    if not totals:
        return None
    stretches = np.array_split(np.array(totals), min(_LOSS_POINTS, len(totals)))
    means = np.array([stretch.mean(axis=0) for stretch in stretches])
    return means[:, 0], means[:, 1]
