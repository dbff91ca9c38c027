"""The weights that a run starts from.

They depend on the seed and on each tensor's name and shape alone, so every implementation starts
from the same ones.
"""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from repro.backend.checkpoint import check_fit, load_model
from repro.backend.foreign import read_foreign
from repro.backend.spec import RunSpec
from repro.data.split import Array
from repro.errors import InputError, listing
from repro.user_code.parts import own_weights

_RESNET_PART = re.compile(r"backbone\.|roi_head\.(?=layer4\.)")
_BY_CLASS = ("roi_head.classes.", "roi_head.offsets.")


def first_weights(shapes: Mapping[str, Sequence[int]], spec: RunSpec) -> dict[str, Tensor]:
    """Those of a run. The user's parts keep what they give themselves under its seed."""
    recipe = spec.recipe
    of_users_parts = own_weights(recipe, spec.seed, spec.imagenet) if recipe.has_users_parts else {}
    if recipe.backbone.is_users:  # drawn weights in place of pretrained ones would pass unseen
        tensors = {name for name in of_users_parts if "num_batches_tracked" not in name}
        if missing := sorted(
            name for name in tensors - shapes.keys() if name.startswith("backbone.")
        ):
            raise InputError(f"The backbone of {spec.impl} has no place for {listing(missing, 3)}.")
    given = {name: values for name, values in of_users_parts.items() if name in shapes}
    if misfits := [name for name in given if given[name].shape != tuple(shapes[name])]:
        raise InputError(f"{spec.impl} has other shapes than your code for {listing(misfits, 3)}.")

    imagenet = None if recipe.backbone.is_users else spec.imagenet
    return starting_weights(shapes, spec.seed, imagenet, spec.start_from, given, spec.classes)


def starting_weights(
    shapes: Mapping[str, Sequence[int]],
    seed: int,
    imagenet: Path | None,
    earlier_model: Path | None = None,
    of_users_parts: Mapping[str, Tensor] = frozendict(),
    classes: Sequence[str] | None = None,
) -> dict[str, Tensor]:
    """Each tensor is the earlier model's if that has it, or else the user's or ImageNet's, or else
    drawn. The layers that tell classes apart are inherited only for the same `classes`."""
    given = _from_imagenet(imagenet, shapes) if imagenet else {}
    given |= of_users_parts
    if earlier_model:
        card, state = load_model(earlier_model)
        has_other_classes = classes is not None and list(classes) != card.classes
        inherited = {
            name: values
            for name, values in state.weights.items()
            if name in shapes and not (has_other_classes and name.startswith(_BY_CLASS))
        }
        check_fit(inherited, {name: shapes[name] for name in inherited}, earlier_model)
        given |= inherited
    return {
        name: given[name]
        if name in given
        else torch.from_numpy(_draw(name, tuple(shape), seed)).float()
        for name, shape in shapes.items()
    }


def _from_imagenet(file: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    ours = {_RESNET_PART.sub("", name): name for name in shapes if _RESNET_PART.match(name)}
    # The classifier is never used, and neither are the last stages of a backbone that ends early.
    unused = {"fc", "layer2", "layer3", "layer4"} - {name.split(".")[0] for name in ours}
    weights = {
        name: values
        for name, values in read_foreign(file)[0].items()
        if name.split(".")[0] not in unused
    }
    check_fit(weights, {theirs: shapes[name] for theirs, name in ours.items()}, file)
    return {name: weights[theirs] for theirs, name in ours.items()}


def _draw(name: str, shape: tuple[int, ...], seed: int) -> Array:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    if _RESNET_PART.match(
        name
    ):  # a stand-in for ImageNet, with BN statistics that are not neutral either
        if len(shape) > 1:
            return rng.normal(0, fan_in**-0.5, shape)
        return (
            rng.uniform(0.7, 1.3, shape)
            if name.endswith(("weight", "var"))
            else rng.normal(0, 0.1, shape)
        )
    if name.endswith(("bias", "running_mean")):
        return np.zeros(shape)
    if len(shape) == 1:  # a norm that a row's changes have added to a baseline
        return np.ones(shape)
    if name.startswith(("pyramid.", "roi_head.fc")):
        return rng.uniform(-1, 1, shape) * math.sqrt(6 / (fan_in + fan_out))  # Glorot
    return rng.normal(0, 0.001 if name.startswith("roi_head.offsets") else 0.01, shape)
