"""Run records of format 1, which has no keys, as records of today."""

from typing import Any

from repro.files import digest
from repro.settings.catalog import Catalog, built_in_rows
from repro.settings.changes import Values, differences, flattened, is_whole_protocol, values_of
from repro.settings.recipe import Recipe


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    context = stored["context"]
    recipe = Recipe.model_validate(stored["settings"])
    usual = Catalog.load(context["base_recipe"], context["profile"])

    shared = {name: context[name] for name in context if name not in ("data", "departures")}
    shared["device"] = context["device"].partition(":")[0]
    # Format 1 does not say what a weight file held, or how the user's file defined the rows that a
    # run built on. Such a run is not known to be like any other, so it stands alone.
    has_weight_file = recipe.backbone.weights not in ("imagenet", "random")
    has_unknown_needs = context["recipe"] != context["base_recipe"] and (
        recipe.task == "fast" or recipe.train.frozen_trunk
    )
    if has_weight_file or has_unknown_needs:
        shared["run"] = stored["name"]

    places = [
        {
            "setup": context | {"key": digest(shared)},
            "table": table,
            "row": row,
            "title": title,
            "changes": _row_changes(usual, row, recipe, context),
            "comparable": context["comparable"]
            and is_whole_protocol(usual, row)
            and recipe.backbone.weights != "random",
            "experiment": digest(values_of(recipe)),
            "code": stored["name"].rpartition("-")[2],
        }
        for row, table, title in _rows(stored)
        if stored["action"] == "train"
    ]
    return stored | {"format": 2, "places": places}


def _rows(stored: dict[str, Any]) -> list[tuple[str, int | str, str]]:
    """The name, table and title of each row that the run answers."""
    name = stored["row"]
    if stored.get("table") is not None or name not in built_in_rows():
        return [(name, stored.get("table") or name, stored.get("title", ""))]
    return [
        (other, row.table, row.title)
        for other, row in built_in_rows().items()
        if name in (other, row.same_as) and row.table
    ]


def _row_changes(usual: Catalog, row: str, recipe: Recipe, context: dict[str, Any]) -> Values:
    if row not in built_in_rows():
        return {}
    changes = differences(values_of(recipe), values_of(usual.recipe(row)))
    # Where the profile has changed since, the user did not change the row.
    of_profile = flattened(usual.profile.settings) | flattened(usual.profile.detector_settings)
    return {
        name: value
        for name, value in changes.items()
        if name in context["changes"] or name not in of_profile
    }
