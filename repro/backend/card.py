"""What a model file says about itself. Reading it needs no PyTorch."""

from pathlib import Path

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from repro.errors import InputError
from repro.settings.recipe import Recipe
from repro.user_code.model_files import trusted_recipe

IMAGE_HASH_LENGTH = 12
FORMAT = 2  # format 1 calls the task "faster" "joint", which `Recipe` reads too


class ModelCard(BaseModel, frozen=True):
    """What is needed, beside the weights, to use a model."""

    recipe: Recipe
    classes: list[str]
    class_ids: list[str]  # as JSON text
    trained_on: list[str] = []  # the start of each training image's content hash
    code: dict[str, str] = {}  # the digest of each class of the user's that the recipe names


def runnable_card(path: Path, trust_code: bool) -> ModelCard:
    """Any model that is built from a file takes its recipe from here, and not from `load_card`."""
    card = load_card(path)
    recipe = trusted_recipe(card.recipe, card.code, path, trust_code)
    return card.model_copy(update={"recipe": recipe})


def load_card(path: Path) -> ModelCard:
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        if int(metadata["fpn_repro_format"]) > FORMAT:
            raise InputError(f"{path} was written by a newer fpn-repro. Upgrade to open it.")
        return ModelCard.model_validate_json(metadata["card"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not a model file of fpn-repro. "
            "`fpn-repro weights import` converts MMDetection's."
        ) from error
