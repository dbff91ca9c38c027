"""Which settings a gate runs with: the flags', the reference's, or those of given weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from repro.backend.card import ModelCard
from repro.errors import InputError, listing
from repro.harness.gate.reference import Reference, Task
from repro.settings.catalog import setting_names
from repro.settings.request import Request

ROWS = {"rpn": "1c", "faster": "joint"}
# A model may have had any schedule and any share of the data, and the gate's runs are short.
_NOT_FROM_WEIGHTS = ("train.", "input.train_images", "input.val_images", "backbone.weights")
# Under another value of one of these, trained weights compute something that they never learned.
_LEARNED = (
    *("backbone.depth", "backbone.width", "backbone.style", "pyramid.", "anchors."),
    *("backbone.timm", "backbone.module", "backbone.options", "rpn.head_"),
    *("input.object_scale", "rpn.levels", "rpn.shared_head"),
    *("roi.level", "roi.pooling", "roi.head", "roi.fc_width", "roi.offset_scales"),
)


def with_gate_profile(request: Request) -> Request:
    return replace(request, profile=request.profile or ("small" if request.names_data else "gate"))


def with_recorded_flags(request: Request, reference: Reference) -> Request:
    """A flag that is not given again is the reference's."""
    recorded: dict[str, Any] = {
        name: str(value) if name in ("recipe", "anchors") else value
        for name, value in reference.flags.items()
        if name not in request.typed
    }
    return replace(request, **recorded, typed=request.typed.union(recorded))


def with_settings_of(card: ModelCard, weights: Path, request: Request, task: Task) -> Request:
    """A setting that no flag gives is the model's. A flag may not change what it has learned."""
    if card.recipe.task not in ("faster", task):
        wanted = "an RPN or a Faster R-CNN" if task == "rpn" else "a Faster R-CNN"
        raise InputError(f"--task {task} needs the weights of {wanted}, and {weights} is not one.")
    catalog = with_gate_profile(request).catalog()
    asked = flat_settings(catalog.recipe(ROWS[task]).model_dump(mode="json"))
    trained = flat_settings(card.recipe.model_dump(mode="json"))

    of_profile = {
        *setting_names(catalog.profile.settings),
        *setting_names(catalog.profile.detector_settings),
    }
    given = catalog.typed_settings()
    if "profile" in request.typed:
        given |= of_profile
    if "recipe" in request.typed:
        given |= asked.keys() - of_profile
    differing = [
        name
        for name in asked
        if asked[name] != trained[name]
        and not name.startswith(_NOT_FROM_WEIGHTS)
        and (task == "faster" or not name.startswith("roi."))
    ]
    if clashes := [name for name in differing if name in given and name.startswith(_LEARNED)]:
        changes = [f"{name} is {asked[name]} and was {trained[name]}" for name in clashes]
        raise InputError(
            f"{weights} was not trained with the settings that you name: {listing(changes)}. "
            "Leave out --recipe, --profile, --anchors and --set to take the model's own."
        )

    adopted = [f"{name}={json.dumps(trained[name])}" for name in differing if name not in given]
    # The downloaded weights may not fit such a backbone.
    if card.recipe.backbone.weights != "imagenet" and asked["backbone.weights"] == "imagenet":
        adopted.append("backbone.weights=random")
    return replace(request, overrides=[*adopted, *request.overrides])


def flat_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """A dumped recipe's values, by names such as `roi.pooling`."""
    return {
        f"{section}.{key}": value
        for section, settings in recipe.items()
        if isinstance(settings, dict) and section != "baselines"
        for key, value in settings.items()
    }
