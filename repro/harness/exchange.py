"""Trained weights from and to MMDetection."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import Tensor

from baselines.mmdetection.config import model_config
from baselines.mmdetection.config_settings import (
    Config,
    Settings,
    numbers_classes_by_list,
    settings_of,
)
from baselines.mmdetection.config_text import parse_config
from baselines.mmdetection.names import our_name, their_name
from repro.backend.card import ModelCard
from repro.backend.checkpoint import State, check_fit, load_model, save_model
from repro.backend.foreign import read_foreign
from repro.errors import InputError, UnsupportedError, unknown
from repro.files import atomic
from repro.harness.imported_classes import listed_names, output_classes
from repro.model.detector import Detector
from repro.settings.changes import flattened
from repro.settings.recipe import Recipe
from repro.settings.request import Request
from repro.settings.yaml_files import explain

_CARD_KEY = "fpn_repro_card"  # in the `meta` of a checkpoint that we exported


class Imported(NamedTuple):
    card: ModelCard
    assumptions: list[str]  # what the checkpoint left open


def import_weights(source: Path, target: Path, request: Request) -> Imported:
    """Convert a checkpoint of MMDetection's RPN or Faster R-CNN.

    Later sources of settings win: the request's built-in recipe and profile, the checkpoint, and
    the settings that the user wrote, with `--set` or in a recipe file.
    """
    _check_target(target, [".safetensors"])
    their_weights, meta = read_foreign(source)
    weights = {our_name(name): values for name, values in their_weights.items()}
    if _CARD_KEY in meta:
        imported = Imported(_exported_card(meta, request, source), [])
    else:
        imported = _describe(weights, meta, request, source)

    _refuse_users_code(imported.card, source)
    with torch.device("meta"):
        expected = Detector(imported.card.recipe, len(imported.card.classes)).state_dict()
    check_fit(weights, {name: tensor.shape for name, tensor in expected.items()}, source)
    # Copied, because tensors may be views of one storage, which safetensors refuses.
    weights = {name: values.to(torch.float32, copy=True) for name, values in weights.items()}
    save_model(target, imported.card, State(weights, {}, 0))
    return imported


def export_weights(source: Path, target: Path) -> None:
    """Write a checkpoint that MMDetection loads. It holds only tensors and plain data."""
    _check_target(target, [".pth", ".pt"])
    card, state = load_model(source)
    _refuse_users_code(card, source)
    meta = {
        "dataset_meta": {"classes": card.classes},
        "model": model_config(card.recipe, len(card.classes)),
        _CARD_KEY: card.model_dump_json(),
    }
    tensors = {}
    for name, values in state.weights.items():
        renamed = their_name(name, rpn_only=not card.recipe.has_roi_head)
        tensors[renamed] = values
        if renamed.endswith(".running_var"):
            tensors[renamed.replace("running_var", "num_batches_tracked")] = torch.tensor(0)
    with atomic(target) as partial, partial.open("wb") as file:
        torch.save({"state_dict": tensors, "meta": meta}, file)


def _refuse_users_code(card: ModelCard, source: Path) -> None:
    recipe = card.recipe
    if recipe.backbone.timm or recipe.references or recipe.baselines:
        raise InputError(
            f"{source} names code or parts of its own, and only the paper's network is converted. "
            "None of that code was run."
        )


def _check_target(target: Path, suffixes: list[str]) -> None:
    if target.suffix.lower() not in suffixes:
        raise InputError(
            f"This command writes only {' or '.join(suffixes)} files, so {target} would not be "
            f"what its name says. Name it {target.stem}{suffixes[0]}."
        )
    if target.exists():
        raise InputError(f"{target} exists already. Remove it, or choose another name.")


def _chosen_settings(request: Request) -> Settings:
    """Those that the user wrote."""
    catalog = request.catalog()
    values = flattened(catalog.shared_settings("faster"))
    names = sorted(catalog.typed_settings())
    for name in names:
        if name not in values:
            raise unknown("setting", name, values)
    return {name: values[name] for name in names}


def _exported_card(meta: dict[str, Any], request: Request, source: Path) -> ModelCard:
    try:
        card = ModelCard.model_validate_json(meta[_CARD_KEY])
    except ValidationError as error:
        raise InputError(f"{source} is damaged, or is from a newer fpn-repro.") from error
    recipe = _with_settings(card.recipe, _chosen_settings(request), source)
    return card.model_copy(update={"recipe": recipe})


def _describe(
    weights: dict[str, Tensor], meta: dict[str, Any], request: Request, source: Path
) -> Imported:
    chosen = _chosen_settings(request)
    config = _config(meta, chosen, source)
    try:
        stated = settings_of(config, chosen)
    except UnsupportedError as error:
        raise InputError(f"The config in {source} cannot be followed: {error}") from error
    if "backbone.style" not in stated | chosen:
        raise InputError(
            f"{source} does not say which pixels its backbone expects. Add --set "
            "backbone.style=torchvision for MMDetection's pytorch style, or --set "
            "backbone.style=msra for its caffe style."
        )

    is_detector = any(name.startswith("roi_head.") for name in weights)
    base = request.catalog().unchanged()
    settings = {"backbone.weights": "random"} | _architecture(weights) | stated | chosen
    recipe = _with_settings(base.recipe("joint" if is_detector else "1c"), settings, source)
    if "anchors.sizes" in stated and "anchors.sizes" not in chosen:
        sizes = [size / recipe.input.object_scale for size in stated["anchors.sizes"]]
        recipe = _with_settings(recipe, {"anchors.sizes": sizes}, source)

    fallback = f"--recipe {request.recipe} --profile {base.profile_name}"
    assumptions = [
        f"The checkpoint does not state its {what}, so we took {setting} from {fallback}."
        for what, setting in (("anchors", "anchors.sizes"), ("image size", "input.short_side"))
        if setting not in settings
    ]
    if not is_detector:
        return Imported(ModelCard(recipe=recipe, classes=["object"], class_ids=["1"]), assumptions)

    names = listed_names(meta)
    classifier = weights.get("roi_head.classes.bias")
    outputs = len(names) if classifier is None else classifier.numel() - 1  # less the background
    in_listed_order = numbers_classes_by_list(config)
    classes = output_classes(names, outputs, request.data, source, in_listed_order=in_listed_order)
    if request.data is None and not in_listed_order and outputs > 1:
        assumptions.append(
            "The classes are taken in the order of the checkpoint's list. If the training file "
            "lists them in another order, they are mislabelled: import again with --data."
        )
    card = ModelCard(
        recipe=recipe,
        classes=[category.name for category in classes],
        class_ids=[category.id for category in classes],
    )
    return Imported(card, assumptions)


def _config(meta: dict[str, Any], chosen: Settings, source: Path) -> Config:
    """The checkpoint's config. It is empty if there is none, or the user has replaced it."""
    text = meta.get("cfg") or meta.get("config")
    if not isinstance(text, str):
        return {}
    try:
        return parse_config(text)
    except ValueError as error:
        if "backbone.style" in chosen:
            return {}
        raise InputError(
            f"The config in {source} cannot be read without running it: {error}. To do without "
            "it, name backbone.style with --set, and every setting that differs from the recipe's."
        ) from error


def _architecture(weights: dict[str, Tensor]) -> Settings:
    """The settings that the tensors' names and shapes give."""
    depth = 18
    if "backbone.layer1.0.conv3.weight" in weights:
        depth = 101 if "backbone.layer3.22.conv1.weight" in weights else 50
    settings: Settings = {
        "backbone.depth": depth,
        "pyramid.enabled": any(name.startswith(("pyramid.", "neck.")) for name in weights),
        "roi.head": "conv5" if "roi_head.layer4.0.conv1.weight" in weights else "2fc",
    }
    biases = {
        "backbone.width": "backbone.bn1.bias",
        "pyramid.channels": "pyramid.output.2.bias",
        "roi.fc_width": "roi_head.fc1.bias",
    }
    return settings | {
        setting: weights[name].numel() for setting, name in biases.items() if name in weights
    }


def _with_settings(recipe: Recipe, settings: Settings, source: Path) -> Recipe:
    content = recipe.model_dump()
    for name, value in settings.items():
        section, key = name.split(".", 1)
        content[section][key] = value
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        raise InputError(f"Bad settings for the model in {source}: {explain(error)}") from error
