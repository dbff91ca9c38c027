"""The code that a model file names: kept beside it, found again, and run only when trusted."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from repro.errors import InputError, listing
from repro.files import digest
from repro.settings.recipe import Recipe
from repro.user_code.reference import code_of, locate

_COPIES = "code"  # a folder beside the model file


def code_digests(recipe: Recipe) -> dict[str, str]:
    """Of the user's files alone, so that a model outlives an upgrade of a library."""
    return {reference: digest(code_of(reference).files) for reference in recipe.references}


def copy_code(recipe: Recipe, folder: Path) -> None:
    """The user goes on editing, and the model in `folder` needs the files as they were."""
    for reference in recipe.references:
        root, _, _, is_file = locate(reference)
        for name in code_of(reference).files if is_file else ():
            (folder / _COPIES / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, folder / _COPIES / name)


def trusted_recipe(
    recipe: Recipe, digests: Mapping[str, str], model_file: Path, trust_code: bool
) -> Recipe:
    """The model's recipe, with each reference pointing at the code that it was trained with."""
    # MMDetection imports and calls whatever its config names.
    named = [*recipe.references, *(f"its changes to {impl}'s config" for impl in recipe.baselines)]
    if named and not trust_code:
        raise InputError(
            f"{model_file} names code: {listing(named)}. None of it was run. If you trust it, add "
            "--trust-code, or trust_code=True in Python."
        )
    return recipe.with_references(
        lambda reference: _as_trained(reference, digests.get(reference), model_file)
    )


def _as_trained(reference: str, trained_with: str | None, model_file: Path) -> str:
    where, _, class_name = reference.rpartition(":")
    candidates = [reference]
    if where.endswith(".py"):
        beside, name = model_file.resolve().parent, Path(where).name
        files = [Path(where), beside / _COPIES / name, beside / name]
        candidates = [f"{file}:{class_name}" for file in files if file.is_file()]
    for candidate in candidates:
        try:
            if digest(code_of(candidate).files) == trained_with:
                return candidate
        except InputError:  # a file in the middle of an edit; its copy may still be whole
            continue
    raise InputError(
        f"{model_file} was trained with {reference}, which is missing or has been edited since. "
        f"Put the folder {_COPIES}/ from its run beside it."
    )
