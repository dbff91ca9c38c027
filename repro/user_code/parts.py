"""Builds the parts of the network that a recipe takes from the user, or from timm."""

import inspect
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repro.errors import InputError
from repro.settings.recipe import Recipe
from repro.user_code.reference import load_class, users_frames
lazy from repro.user_code.timm_backbone import TimmBackbone

TRIAL_CANVAS = (224, 288)  # of a trial image: not square, and odd at level 5


def own_backbone(recipe: Recipe, weights: Path | None = None) -> nn.Module:
    settings = recipe.backbone
    if settings.timm:
        return TimmBackbone(settings, recipe.backbone_levels, weights)
    return _construct(settings.module, (), settings.options)


def own_pyramid(recipe: Recipe, channels_in: Mapping[int, int]) -> nn.Module:
    settings = recipe.pyramid
    arguments = dict(channels_in), settings.channels, recipe.levels
    return _construct(settings.module, arguments, settings.options)


def own_head(recipe: Recipe, channels: int) -> nn.Module:
    arguments = channels, recipe.anchors_per_cell
    return _construct(recipe.rpn.head_module, arguments, recipe.rpn.head_options)


def backbone_channels(recipe: Recipe, backbone: nn.Module | None) -> dict[int, int]:
    """By level. Those of a user's `backbone` are found by trying it."""
    if backbone is None or not recipe.backbone.is_users:
        return {level: recipe.backbone.channels(level) for level in recipe.backbone_levels}
    with torch.no_grad(), users_frames(recipe.references):
        maps = backbone.eval()(torch.zeros(1, 3, *TRIAL_CANVAS))
    backbone.train()
    check_maps("The backbone", maps, recipe.backbone_levels, images=1, may_have_more=True)
    return {level: maps[level].shape[1] for level in recipe.backbone_levels}


def check_maps(
    part: str,
    maps: Any,
    levels: tuple[int, ...],
    images: int,
    channels: int | None = None,
    may_have_more: bool = False,
) -> None:
    """Refuse what is not {level: [N, C, H, W]} for a trial image."""
    if not isinstance(maps, Mapping):
        raise InputError(f"{part} must return a dict by level, not a {type(maps).__name__}.")
    if not set(levels) <= set(maps) or (len(maps) > len(levels) and not may_have_more):
        raise InputError(f"{part} must return the levels {list(levels)}, not {list(maps)}.")
    for level in levels:
        shape = list(getattr(maps[level], "shape", ()))
        has_channels = shape[1] if len(shape) == 4 else "C"
        expected = [images, channels or has_channels, *trial_size(level)]
        if shape != expected:
            raise InputError(
                f"{part} returns the shape {shape} at level {level} for images of "
                f"{TRIAL_CANVAS[0]}x{TRIAL_CANVAS[1]}. Its stride of {2**level} needs {expected}."
            )


def trial_size(level: int) -> list[int]:
    return [-(-side // 2**level) for side in TRIAL_CANVAS]


def own_parts(recipe: Recipe, seed: int, imagenet: Path | None) -> dict[str, nn.Module]:
    """Each as it initialises itself under `seed`, by the prefix of its tensors' names."""
    parts: dict[str, nn.Module] = {}
    if recipe.backbone.is_users:
        with seeded(seed, "backbone"):
            parts["backbone."] = own_backbone(recipe, imagenet)
    channels = backbone_channels(recipe, parts.get("backbone."))
    if recipe.has_users_pyramid:
        with seeded(seed, "pyramid"):
            parts["pyramid."] = own_pyramid(recipe, channels)
    if recipe.has_users_head:
        for name in recipe.rpn.head_names:
            with seeded(seed, name):
                parts[f"rpn.heads.{name}."] = own_head(recipe, recipe.channels_of_heads(channels))
    return parts


def own_weights(recipe: Recipe, seed: int, imagenet: Path | None) -> dict[str, Tensor]:
    parts = own_parts(recipe, seed, imagenet).items()
    return {
        prefix + name: values
        for prefix, part in parts
        for name, values in part.state_dict().items()
    }


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """Every global generator that a module might draw from. Each is put back afterwards."""
    number = zlib.crc32(f"{seed} {purpose}".encode())
    of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(number)
        random.seed(number)
        np.random.seed(number)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)  # noqa: NPY002


def _construct(
    reference: str | None, arguments: tuple[Any, ...], options: Mapping[str, Any]
) -> nn.Module:
    assert reference is not None
    kind = load_class(reference)
    if not issubclass(kind, nn.Module):
        raise InputError(f"{reference} must be a subclass of torch.nn.Module.")
    try:
        inspect.signature(kind.__init__).bind(None, *arguments, **options)
        if kind.__init__ is nn.Module.__init__ and (arguments or options):
            raise TypeError("it has no __init__")
    except TypeError as error:
        given = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in options.items())]
        raise InputError(
            f"{reference} cannot be called as {kind.__name__}({', '.join(given)}): {error}."
        ) from error
    with users_frames([reference]):
        return kind(*arguments, **options)
