"""How a user's settings differ from the built-in ones.

Resolved values are compared, so it does not matter how a change was asked for. A setting counts as
part of the model unless it is listed here, so a new one never passes as the paper's unseen.
"""

from collections.abc import Collection, Mapping
from typing import Any

from repro.settings.catalog import Catalog, built_in_rows
from repro.settings.recipe import Recipe

type Values = dict[str, Any]  # "section.setting" -> its value, as JSON holds it

IMAGENET = frozenset({"backbone.weights", "backbone.style"})
# With other values for these, a row is the same model, trained for longer or on less.
SCALE = IMAGENET | {
    "input.train_images",
    "input.val_images",
    "train.steps",
    "train.epochs",
    "train.batch",
    "train.rate",
    "train.warmup_steps",
}
_LINKS = ("proposals_from", "start_from", "same_as")


def values_of(recipe: Recipe) -> Values:
    """The settings that can affect the recipe's model. An RPN has no use for the RoI head's."""
    sections = recipe.model_dump(mode="json", exclude={"task", "baselines"})
    if not recipe.has_roi_head:
        del sections["roi"]
    return {"task": recipe.task} | flattened(sections)


def flattened(sections: Mapping[str, Mapping[str, Any]]) -> Values:
    return {
        f"{section}.{name}": value
        for section in sections
        for name, value in sections[section].items()
    }


def differences(values: Values, usual: Values) -> Values:
    return {name: value for name, value in values.items() if usual.get(name) != value}


def row_changes(catalog: Catalog, name: str) -> Values:
    """Where a built-in row, or a row that it builds on, is not as it comes at this profile."""
    if name not in built_in_rows():
        return {}
    usual = catalog.unchanged()
    row, usual_row = catalog.row(name), usual.row(name)
    changes = differences(values_of(catalog.recipe(name)), values_of(usual.recipe(name)))
    for link in _LINKS:
        needed = getattr(row, link)
        if needed != getattr(usual_row, link):
            changes[link] = needed
        elif needed:
            changes = row_changes(catalog, needed) | changes
    return changes


def model_changes(changes: Values) -> Values:
    """Those after which a row is no longer the paper's."""
    return {name: value for name, value in changes.items() if name not in SCALE}


def is_whole_protocol(catalog: Catalog, row: str) -> bool:
    """A built-in row at full scale, with at most one set of ImageNet weights for another."""
    changes = row_changes(catalog, row)
    is_pretrained = changes.get("backbone.weights") != "random"
    is_built_in = row in built_in_rows() and changes.keys() <= IMAGENET
    return catalog.profile_name == "full" and is_built_in and is_pretrained


def shared_values(catalog: Catalog, *, detectors: bool) -> list[Values]:
    """What every row starts from: an RPN, and in a table of `detectors` then a detector too."""
    of_rpns = flattened(catalog.shared_settings("rpn"))
    shared = [{name: of_rpns[name] for name in of_rpns if not name.startswith("roi.")}]
    if detectors:
        shared.append(flattened(catalog.shared_settings("fast")))
    return shared


def shared_changes(catalog: Catalog, *, detectors: bool) -> Values:
    """The shared values that are not the built-in ones, and the rows that were replaced."""
    changed = shared_values(catalog, detectors=detectors)
    usual = shared_values(catalog.unchanged(), detectors=detectors)
    changes: Values = {}
    for values, usual_values in zip(changed, usual, strict=True):
        changes |= differences(values, usual_values)
    return changes | {
        f"row {name}": "your own" for name in catalog.custom.rows if name in built_in_rows()
    }


def overruled_rows(catalog: Catalog, shared: Collection[str]) -> dict[str, Any]:
    """What the user has done to the definitions of built-in rows, which `shared_values` hides."""
    defined = {name for row in built_in_rows().values() for name in flattened(row.settings)}
    replaced = {
        name: row.model_dump(mode="json", exclude={"title", "table"})
        for name, row in catalog.custom.rows.items()
        if name in built_in_rows()
    }
    return {"settings": sorted(defined & catalog.typed_settings() & set(shared)), "rows": replaced}
