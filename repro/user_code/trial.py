"""Tries the user's parts on a small image, so that their faults show before any long work."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repro.errors import InputError, listing
from repro.settings.recipe import Recipe
from repro.user_code.parts import TRIAL_CANVAS, backbone_channels, check_maps, seeded, trial_size
from repro.user_code.reference import users_frames

_IMAGES = 2


def try_parts(recipe: Recipe, parts: Mapping[str, nn.Module]) -> None:
    """`parts` are those of `own_parts`, and are changed by this."""
    for part in parts.values():
        part.to(memory_format=torch.channels_last)  # as in a run
    with seeded(0, "trial"), users_frames(recipe.references):
        outputs = _outputs(recipe, parts)
        if trained := [values.sum() for values in outputs if values.requires_grad]:
            torch.stack(trained).sum().backward()

    is_frozen = {"backbone.": recipe.has_frozen_backbone, "pyramid.": recipe.train.frozen_trunk}
    for prefix, part in parts.items():
        if not is_frozen.get(prefix):
            refuse_unreached(part.named_parameters(prefix.removesuffix(".")))


def refuse_unreached(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """After a backward pass."""
    names = [name for name, tensor in parameters if tensor.requires_grad and tensor.grad is None]
    if names:
        raise InputError(
            f"No gradient reaches {listing(names, 8)}, so they would never be trained. Use them in "
            "`forward`, remove them, or call requires_grad_(False) on them."
        )


def _random_maps(channels: Mapping[int, int]) -> dict[int, Tensor]:
    """{level: [N, C, H, W]} as of trial images."""
    return {level: _random_map(count, trial_size(level)) for level, count in channels.items()}


def _outputs(recipe: Recipe, parts: Mapping[str, nn.Module]) -> list[Tensor]:
    """All that the rest of the network would read from the parts."""
    outputs = []
    backbone = parts.get("backbone.")
    channels = backbone_channels(recipe, backbone)
    if backbone is not None:
        maps = backbone(_random_map(3, TRIAL_CANVAS))
        outputs += [maps[level] for level in channels]
    if "pyramid." in parts:
        maps = parts["pyramid."](_random_maps(channels))
        check_maps("The pyramid", maps, recipe.levels, _IMAGES, recipe.pyramid.channels)
        outputs += maps.values()
    for prefix, head in parts.items():
        if prefix.startswith("rpn."):
            size = trial_size(recipe.rpn.levels[0])
            answer = head(_random_map(recipe.channels_of_heads(channels), size))
            outputs += _checked_answer(answer, recipe.anchors_per_cell, size)
    return outputs


def _checked_answer(answer: Any, anchors: int, size: list[int]) -> list[Tensor]:
    expected = [[_IMAGES, anchors, *size], [_IMAGES, 4 * anchors, *size]]
    values = list(answer) if isinstance(answer, tuple | list) else [answer]
    shapes = [list(getattr(tensor, "shape", ())) for tensor in values]
    if shapes != expected:
        raise InputError(
            "The RPN head must return logits [N, A, H, W] and offsets [N, 4 * A, H, W], which here "
            f"is {expected}, not {shapes}."
        )
    return values


def _random_map(channels: int, size: Iterable[int]) -> Tensor:
    return torch.randn(_IMAGES, *size, channels).permute(0, 3, 1, 2)
