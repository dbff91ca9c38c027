"""The cards of a model that is about to be run, and of the RPN that proposes for it."""

from pathlib import Path

from repro.backend.card import ModelCard, runnable_card
from repro.errors import InputError


def checked_cards(
    weights: Path, proposer: Path | None, trust_code: bool
) -> tuple[ModelCard, ModelCard | None]:
    card = runnable_card(weights, trust_code)
    proposer_card = runnable_card(proposer, trust_code) if proposer else None
    if card.recipe.task == "fast" and not (proposer_card and proposer_card.recipe.task == "rpn"):
        raise InputError(
            f"{weights} is a Fast R-CNN, which needs proposals. Name an RPN's weights with "
            "--proposer."
        )
    if card.recipe.task != "fast" and proposer:
        raise InputError(f"{weights} makes its own proposals, so it takes no --proposer.")
    return card, proposer_card
