"""Finds the ImageNet weights that a recipe names."""

from importlib import util
from pathlib import Path

import huggingface_hub

from repro.errors import InputError
from repro.settings.recipe import Backbone
lazy from repro.user_code.timm_backbone import hub_repository


def backbone_file(settings: Backbone) -> Path | None:
    """The ImageNet weights on disk, downloaded if need be; None for random ones."""
    if settings.timm and not util.find_spec("timm"):
        raise InputError('backbone.timm needs timm. Run `pip install ".[timm]"` in the checkout.')
    if settings.weights == "random" or settings.module:
        return None
    if settings.weights != "imagenet":
        if not (file := Path(settings.weights).expanduser().resolve()).is_file():
            raise InputError(
                f"backbone.weights is `imagenet`, `random` or a file, and there is no file {file}."
            )
        return file
    resnet = f"timm/resnet{settings.depth}.tv_in1k"  # torchvision's V1 weights
    where = hub_repository(settings) if settings.timm else resnet, "model.safetensors"
    cached = huggingface_hub.try_to_load_from_cache(*where)
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(*where))
    except (
        Exception
    ) as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise InputError(
            f"Cannot download {where[0]} from huggingface.co ({type(error).__name__}). "
            "To use a local copy: "
            "--set backbone.weights=FILE --set backbone.style=torchvision"
        ) from error
