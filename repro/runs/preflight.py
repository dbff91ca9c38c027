"""Checks of what the user brings to a recipe, made by the command before it starts any run."""

from pathlib import Path

from repro.backend.card import load_card
from repro.errors import InputError, listing
from repro.runs.progress import messages
from repro.settings.changes import differences, values_of
from repro.settings.recipe import Recipe
lazy from repro.engine.sparse_route import is_exact
lazy from repro.user_code.parts import backbone_channels, own_parts
lazy from repro.user_code.trial import try_parts

# With other values for these, an earlier model's tensors would not fit, or would mean other things.
_FIXED_BY_FINE_TUNING = (
    *("backbone.depth", "backbone.width", "backbone.style", "backbone.timm"),
    *("pyramid.enabled", "pyramid.channels"),
)


def check_own_parts(recipe: Recipe, imagenet: Path | None) -> None:
    parts = own_parts(recipe, 0, imagenet)
    try_parts(recipe, parts)
    if recipe.task != "rpn":  # an RoI head reads whole maps in any case
        return
    channels = backbone_channels(recipe, parts.get("backbone."))
    if recipe.has_users_head:
        messages.print("With a head of your own, the pyramid and the head train on whole maps.")
    elif "pyramid." in parts and not is_exact(parts["pyramid."], channels):
        name = type(parts["pyramid."]).__name__
        messages.print(
            f"{name} trains densely, on whole maps: it has no sparse route that equals its "
            "`forward`. The RPN head still trains at the sampled cells alone."
        )


def fine_tuning_file(recipe: Recipe) -> Path | None:
    """Only its tensors are read, so any code that it names is not run."""
    if not recipe.train.fine_tune:
        return None
    file = Path(recipe.train.fine_tune)
    trained = values_of(load_card(file).recipe)
    changed = differences(values_of(recipe), trained)
    if clashes := [f"{name}={trained[name]}" for name in _FIXED_BY_FINE_TUNING if name in changed]:
        raise InputError(
            f"To fine-tune {file}, set what it was trained with: {listing(clashes, 9)}."
        )
    return file
