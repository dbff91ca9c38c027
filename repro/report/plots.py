"""A comparison as plots. Colour tells rows apart and line style tells implementations apart."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from repro.metrics.recall import IOU_THRESHOLDS, PROPOSAL_COUNTS
from repro.report.comparison import Comparison
from repro.report.style import panels as new_panels
from repro.report.style import plain_log_axis, save, styled
from repro.report.tables import title
from repro.runs.implementations import IMPLEMENTATIONS
from repro.runs.record import Record, read_log

_IMPLEMENTATIONS = [known.title for known in IMPLEMENTATIONS.values()]
_LOSS_POINTS = 60  # per curve, each the mean of its steps


def write_plots(comparison: Comparison, folder: Path) -> list[Path]:
    figures = {
        folder / f"{comparison.name}-{name}.png": figure
        for name, figure in draw_plots(comparison).items()
    }
    for file, figure in figures.items():
        save(figure, file)
    return list(figures)


def draw_plots(comparison: Comparison) -> dict[str, Figure]:
    if not any(_runs(comparison)):
        return {}
    recall_steps = np.linspace(0, 100, 101).tolist()
    with styled():
        figures = {"scores": _scores(comparison), "losses": _losses(comparison)}
        if comparison.proposals:
            figures["recall-by-iou"] = _curves(
                comparison,
                "IoU",
                IOU_THRESHOLDS.tolist(),
                {"recall_by_iou": "recall of 1000 proposals"},
            )
            figures["recall-by-count"] = _curves(
                comparison,
                "proposals per image",
                PROPOSAL_COUNTS,
                {"recall_by_count": "AR"},
                log=True,
            )
        else:
            panels = {
                "precision_at_50": "precision at IoU 0.5",
                "precision_at_75": "precision at IoU 0.75",
            }
            figures["precision-recall"] = _curves(comparison, "recall", recall_steps, panels)
        for figure in figures.values():
            figure.suptitle(f"{title(comparison)}, measured")
    return figures


def _runs(comparison: Comparison) -> Iterator[tuple[dict[str, Any], Record, Path]]:
    for line in comparison.lines:
        row = (
            f"({comparison.short(line.row)}) {line.title}"
            if isinstance(comparison.table, int)
            else line.title
        )
        for impl, cell in line.cells.items():
            for record, folder in cell.runs.values():
                yield (
                    {"row": row or line.row, "implementation": IMPLEMENTATIONS[impl].title},
                    record,
                    folder,
                )


def _scores(comparison: Comparison) -> Figure:
    metrics = comparison.metrics[:2]
    frame = pd.DataFrame(
        labels | record.summary.scores for labels, record, _ in _runs(comparison) if record.summary
    )
    figure, panels = new_panels(2, 2, (5.5, 1.3 + 0.5 * frame["row"].nunique()))
    for metric, axes in zip(metrics, panels, strict=True):
        options = {
            "hue": "implementation",
            "hue_order": _IMPLEMENTATIONS,
            "legend": axes is panels[-1],
        }
        sns.barplot(
            frame.astype({metric: float}), x=metric, y="row", errorbar="sd", ax=axes, **options
        )
        for bar in (bar for bars in axes.containers for bar in bars):
            # In a column beside the panel, where no short bar or error bar hides the number.
            place = {
                "transform": axes.get_yaxis_transform(),
                "va": "center",
                "color": bar.get_facecolor(),
            }
            axes.text(1.02, bar.get_center()[1], f"{bar.get_width():.1f}", **place)
        axes.set(ylabel=None)
    panels[-1].tick_params(labelleft=False)
    _legend_beside(panels[-1], gap=0.12)
    return figure


def _curves(
    comparison: Comparison,
    x: str,
    steps: Sequence[float],
    curves: dict[str, str],
    log: bool = False,
) -> Figure:
    figure, panels = new_panels(len(curves), 2, (6, 4.2))
    for (curve, y), axes in zip(curves.items(), panels, strict=True):
        points = [
            labels | {x: step, y: value}
            for labels, record, _ in _runs(comparison)
            if record.summary
            for step, value in zip(
                steps, record.summary.curves[curve], strict=False
            )  # none without objects
        ]
        if points:
            options = {"hue": "row", "style": "implementation", "legend": axes is panels[-1]}
            sns.lineplot(
                pd.DataFrame(points),
                x=x,
                y=y,
                style_order=_IMPLEMENTATIONS,
                errorbar=None,
                ax=axes,
                **options,
            )
        if log:
            plain_log_axis(axes, "x")
            axes.set_xticks(steps, [str(step) for step in steps])
        axes.set_ylim(bottom=0)
    _legend_beside(panels[-1])
    return figure


def _losses(comparison: Comparison) -> Figure:
    points: dict[str, list[dict[str, Any]]] = {}
    for labels, _, folder in _runs(comparison):
        totals = np.array(
            [(entry["step"], sum(entry["losses"].values())) for entry in read_log(folder)]
        )
        stretches = np.array_split(totals, min(_LOSS_POINTS, len(totals))) if len(totals) else []
        for step, loss in (stretch.mean(axis=0) for stretch in stretches):
            points.setdefault(labels["row"], []).append(labels | {"step": step, "loss": loss})
    figure, panels = new_panels(max(len(points), 1), 3, (4, 3))
    for (row, curve), axes in zip(points.items(), panels, strict=False):
        options = {"hue": "implementation", "style": "implementation", "legend": axes is panels[0]}
        orders = {"hue_order": _IMPLEMENTATIONS, "style_order": _IMPLEMENTATIONS}
        sns.lineplot(
            pd.DataFrame(curve), x="step", y="loss", errorbar=None, ax=axes, **options, **orders
        )
        axes.set(title=textwrap.fill(row, 36), ylim=(0, None))
    return figure


def _legend_beside(axes: Axes, gap: float = 0) -> None:
    if axes.get_legend():
        sns.move_legend(axes, "upper left", bbox_to_anchor=(1 + gap, 1), frameon=False)
