"""What a data set holds, as plots."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from repro.data.split import Array, Split
from repro.report.style import panels, plain_log_axis, save, shortened, styled

_MOST_CLASSES = 40
_SIZE_EDGES = np.geomspace(1, 4096, 49)
_ASPECT_EDGES = np.geomspace(1 / 16, 16, 42)


def write_data_plots(name: str, splits: Mapping[str, Split], folder: Path) -> None:
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    labelled = {f" {title}": split for title, split in splits.items()}
    with styled():
        _plot_sizes(name, labelled, folder / "data-sizes.png")
        _plot_classes(name, labelled, folder / "data-classes.png")


def _plot_sizes(name: str, splits: Mapping[str, Split], file: Path) -> None:
    figure, (by_size, by_aspect) = panels(2, 2, (5, 3.6))
    for label, split in splits.items():
        extents = split.xywh[:, 2:]
        width, height = extents[(extents > 0).all(axis=1)].T
        _histogram(by_size, np.sqrt(width * height), _SIZE_EDGES, label)
        _histogram(by_aspect, height / width, _ASPECT_EDGES, label)
    plain_log_axis(by_size, "x", base=4)
    plain_log_axis(by_aspect, "x", base=4)
    by_size.set(xlabel="square root of box area, in pixels of the file", ylabel="% of boxes")
    by_aspect.set(xlabel="height / width", ylabel="% of boxes")
    by_aspect.legend()
    figure.suptitle(f"Boxes of {name}")
    save(figure, file)


def _histogram(axes: Axes, values: Array, edges: Array, label: str) -> None:
    counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
    axes.stairs(100 * counts / max(1, len(values)), edges, linewidth=1.5, label=label)


def _plot_classes(name: str, splits: Mapping[str, Split], file: Path) -> None:
    per_split = {
        label: Counter(split.classes[split.labels].tolist()) for label, split in splits.items()
    }
    totals = sum(per_split.values(), Counter[str]())
    shown = [class_ for class_, _ in totals.most_common(_MOST_CLASSES)]
    figure, [axes] = panels(1, 1, (7, 1.2 + 0.2 * len(shown)))
    left = np.zeros(len(shown))
    for label, boxes in per_split.items():
        counts = np.array([boxes[class_] for class_ in shown])
        axes.barh(range(len(shown)), counts, left=left, label=label)
        left = left + counts
    axes.set_yticks(range(len(shown)), map(shortened, shown))
    axes.set(xlabel="boxes", ylim=(len(shown) - 0.5, -0.5))
    axes.legend(loc="lower right")
    title = f"Classes of {name}"
    if len(totals) > len(shown):
        title += f": the commonest {len(shown)} of {len(totals)}"
    figure.suptitle(title)
    save(figure, file)
