"""The words that say on which data and at which scale a table was measured."""

from collections.abc import Collection, Iterator
from typing import Any

from repro.report.comparison import Comparison
from repro.settings.changes import differences

_TITLES = {
    1: "Table 1: RPN proposals",
    2: "Table 2: Fast R-CNN on fixed proposals",
    3: "Table 3: Faster R-CNN",
    5: "Table 5: sharing features",
    "joint": "Joint training",
    "rpn-ablations": "Further RPN ablations",
    "detection-ablations": "Further detector ablations",
}


def subject(comparison: Comparison) -> str:
    return _TITLES.get(comparison.table, str(comparison.table))


def where(comparison: Comparison) -> str:
    return f"on {comparison.setup.data} ({comparison.setup.profile} profile)"


def title(comparison: Comparison) -> str:
    return f"{subject(comparison)}, {where(comparison)}"


def training(comparison: Comparison, *, with_budget: bool = True) -> Iterator[str]:
    """One sentence, or none if no run has finished."""
    describe = _model_and_budget if with_budget else model
    if scales := sorted({describe(record.settings) for record in comparison.records}):
        yield f"Trained with {'; '.join(scales)}."


def changed_settings(comparison: Comparison, without: Collection[str] = ()) -> Iterator[str]:
    """One sentence, or none if nothing was changed."""
    shared = comparison.setup.changes
    changes = [f"{name}={value}" for name, value in shared.items() if name not in without]
    for line in comparison.lines:
        of_row = differences(line.changes, shared)
        changes += [
            f"{name}={value} in row {line.row}"
            for name, value in of_row.items()
            if name not in without
        ]
    if changes:
        yield f"Changed settings: {', '.join(changes)}."


def model(settings: dict[str, Any]) -> str:
    backbone = settings["backbone"]
    own_class = (backbone.get("module") or "").rpartition(":")[2]
    name = backbone.get("timm") or own_class or f"ResNet-{backbone['depth']}"
    frozen = "a frozen " if backbone.get("frozen") else ""
    return f"{frozen}{name} at short side {settings['input']['short_side']}"


def _model_and_budget(settings: dict[str, Any]) -> str:
    train = settings["train"]
    return f"{model(settings)}, for {train['steps']} steps of {train['batch']} images"
