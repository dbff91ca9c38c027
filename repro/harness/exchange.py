"""Trained weights from and to MMDetection."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baselines.mmdetection.config import model_config
from baselines.mmdetection.limits import caveat
from baselines.mmdetection.names import our_name, their_name
from repro.backend.card import ModelCard
from repro.backend.checkpoint import State, check_fit, load_model, save_model
from repro.backend.foreign import read_foreign
from repro.data.layouts import find_layout
from repro.data.survey import Survey
from repro.errors import InputError, listing
from repro.files import atomic
from repro.model.detector import Detector
from repro.settings.catalog import Catalog
from repro.settings.recipe import Recipe
from repro.settings.request import DataSource


def import_weights(
    source: Path,
    target: Path,
    recipe_name: str,
    profile: str,
    overrides: Sequence[str],
    data: Path | None,
) -> ModelCard:
    """Convert a checkpoint of MMDetection's RPN or Faster R-CNN on the pyramid."""
    _refuse_overwriting(target)
    theirs, meta = read_foreign(source)
    weights = {our_name(name): values for name, values in theirs.items()}
    if "fpn_repro_card" in meta:  # written by `export_weights`
        card = ModelCard.model_validate_json(meta["fpn_repro_card"])
    else:
        row = "joint" if any(name.startswith("roi_head.") for name in weights) else "1c"
        found = [
            "backbone.weights=random",
            f"backbone.depth={_depth(weights)}",
            *_style(meta, overrides, source),
        ]
        recipe = Catalog.load(recipe_name, profile, [*found, *overrides]).recipe(row)
        classes, class_ids = _classes(recipe, meta, data, source)
        card = ModelCard(recipe=recipe, classes=classes, class_ids=class_ids)
    with torch.device("meta"):
        expected = Detector(card.recipe, len(card.classes)).state_dict()
    check_fit(weights, {name: tensor.shape for name, tensor in expected.items()}, source)
    save_model(
        target, card, State({name: values.float() for name, values in weights.items()}, {}, 0)
    )
    return card


def export_weights(source: Path, target: Path) -> None:
    """Write a checkpoint that MMDetection loads. It holds only tensors and plain data."""
    _refuse_overwriting(target)
    card, state = load_model(source)
    caveat(card.recipe)
    tensors = {
        their_name(name, rpn_only=not card.recipe.has_roi_head): one
        for name, one in state.weights.items()
    }
    for name in [name for name in tensors if name.endswith(".running_var")]:
        tensors[name.replace("running_var", "num_batches_tracked")] = torch.tensor(0)
    meta = {
        "dataset_meta": {"classes": card.classes},
        "model": model_config(card.recipe, len(card.classes)),
        "fpn_repro_card": card.model_dump_json(),
    }
    with atomic(target) as partial, partial.open("wb") as file:
        torch.save({"state_dict": tensors, "meta": meta}, file)


def _refuse_overwriting(target: Path) -> None:
    if target.exists():
        raise InputError(f"{target} exists already. Remove it, or choose another name.")


def _depth(weights: dict[str, Tensor]) -> int:
    if "backbone.layer1.0.conv3.weight" not in weights:
        return 18
    return 101 if "backbone.layer3.22.conv1.weight" in weights else 50


def _style(meta: dict[str, Any], overrides: Sequence[str], source: Path) -> list[str]:
    """Shapes cannot tell the two families of backbone apart, but the config inside the checkpoint can."""
    if any(override.startswith("backbone.style=") for override in overrides):
        return []
    named = set(
        re.findall(r"""style=['"](caffe|pytorch)['"]""", str(meta.get("cfg") or meta.get("config")))
    )
    if len(named) != 1:
        raise InputError(
            f"{source} does not say which pixels its backbone expects. Add --set backbone.style=torchvision "
            "for MMDetection's pytorch style, or --set backbone.style=msra for its caffe style."
        )
    return [f"backbone.style={'msra' if named == {'caffe'} else 'torchvision'}"]


def _classes(
    recipe: Recipe, meta: dict[str, Any], data: Path | None, source: Path
) -> tuple[list[str], list[str]]:
    """Names in the order of the model's outputs, and their category ids."""
    if not recipe.has_roi_head:
        return ["object"], ["1"]
    names = [
        str(name)
        for name in meta.get("dataset_meta", {}).get("classes") or meta.get("CLASSES") or []
    ]
    if data is None:
        if not names:
            raise InputError(
                f"{source} does not name its classes. Add --data with the data that it was trained on."
            )
        # Any number would pass for some other class's id, so results name the class instead.
        return names, [json.dumps(name) for name in names]
    layout = find_layout(DataSource(data=data))
    survey = Survey(layout, [layout.val or next(iter(layout.splits))])
    survey.problems.raise_errors()
    [split] = survey.splits.values()
    ids = dict(zip(split.classes.tolist(), split.class_ids.tolist(), strict=True))
    if missing := [name for name in names if name not in ids]:
        raise InputError(f"{source} has classes that {data} does not: {listing(missing)}.")
    return names or list(ids), [ids[name] for name in names or ids]
