"""What a data set holds, as plots."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from repro.data.split import Split
from repro.report.style import panels, plain_log_axis, save, shortened, styled

_MOST_CLASSES = 40


def write_data_plots(name: str, splits: Mapping[str, Split], folder: Path) -> None:
    with styled():
        sizes, (by_side, by_shape) = panels(2, 2, (5, 3.6))
        for title, split in splits.items():
            width, height = split.xywh[(split.xywh[:, 2:] > 0).all(axis=1), 2:].T
            for axes, values, edges in (
                (by_side, np.sqrt(width * height), np.geomspace(1, 4096, 49)),
                (by_shape, height / width, np.geomspace(1 / 16, 16, 42)),
            ):
                counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
                axes.stairs(
                    100 * counts / max(1, len(values)), edges, linewidth=1.5, label=f" {title}"
                )
        for axes, label in (
            (by_side, "square root of box area, in pixels of the file"),
            (by_shape, "height / width"),
        ):
            plain_log_axis(axes, "x", base=4)
            axes.set(xlabel=label, ylabel="% of boxes")
        by_shape.legend()
        sizes.suptitle(f"Boxes of {name}")
        save(sizes, folder / "data-sizes.png")

        per_split = {
            title: Counter(split.classes[split.labels].tolist()) for title, split in splits.items()
        }
        totals = sum(per_split.values(), Counter[str]())
        shown = [one for one, _ in totals.most_common(_MOST_CLASSES)]
        classes, [axes] = panels(1, 1, (7, 1.2 + 0.2 * len(shown)))
        left = np.zeros(len(shown))
        for title, counter in per_split.items():
            axes.barh(
                range(len(shown)),
                counts := np.array([counter[one] for one in shown]),
                left=left,
                label=f" {title}",
            )
            left = left + counts
        axes.set_yticks(range(len(shown)), map(shortened, shown))
        axes.set(xlabel="boxes", ylim=(len(shown) - 0.5, -0.5))
        axes.legend(loc="lower right")
        classes.suptitle(
            f"Classes of {name}"
            + f": the commonest {len(shown)} of {len(totals)}" * (len(totals) > len(shown))
        )
        save(classes, folder / "data-classes.png")
