"""Any of timm's networks with maps at strides 4 to 32, as a backbone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import timm
import torch
from torch import Tensor, nn

from repro.errors import InputError, unknown
from repro.settings.recipe import PIXEL_STATISTICS, Backbone


class TimmBackbone(nn.Module):
    """As in our ResNet, batch norm keeps its statistics. `weights` are timm's own file, if any."""

    scale: Tensor
    shift: Tensor

    def __init__(self, settings: Backbone, levels: Sequence[int], weights: Path | None) -> None:
        super().__init__()
        name = _known_name(settings)
        self.levels = levels
        try:
            self.network = timm.create_model(
                name,
                pretrained=weights is not None,
                pretrained_cfg_overlay=weights and {"file": str(weights)},
                features_only=True,
                out_indices=_stages(name, levels),
            )
        except (RuntimeError, TypeError) as error:
            raise InputError(f"timm cannot make a backbone of {name}: {error}") from error
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(settings.train_norms)

        # Images come normalised by the recipe's statistics, and the network may have had others.
        given_mean, given_deviation = torch.tensor(PIXEL_STATISTICS["torchvision"]) / 255
        config = self.network.pretrained_cfg
        mean, deviation = torch.tensor([config["mean"], config["std"]])
        scale, shift = given_deviation / deviation, (given_mean - mean) / deviation
        self.register_buffer("scale", scale[:, None, None], persistent=False)
        self.register_buffer("shift", shift[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        try:
            maps = self.network(images * self.scale + self.shift)
        except AssertionError as error:  # how timm refuses another size than a network's own
            raise InputError(f"backbone.timm must take images of any size: {error}") from error
        return dict(zip(self.levels, maps, strict=True))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self


def hub_repository(settings: Backbone) -> str:
    """Where timm keeps the pretrained weights."""
    name = _known_name(settings)
    try:
        repository = timm.get_pretrained_cfg(name).hf_hub_id
    except RuntimeError:  # an unknown tag
        repository = None
    if not repository:
        raise unknown(
            "timm model with weights", name, timm.list_pretrained(f"{name.partition('.')[0]}*")
        )
    return repository


def _known_name(settings: Backbone) -> str:
    name = settings.timm or ""
    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    return name


def _stages(name: str, levels: Sequence[int]) -> list[int]:
    """The last of the network's outputs at each level's stride."""
    with torch.device("meta"):
        outputs = timm.create_model(name, features_only=True).feature_info.info
    stage_of = {output["reduction"]: stage for stage, output in enumerate(outputs)}
    if missing := [2**level for level in levels if 2**level not in stage_of]:
        raise InputError(f"timm's {name} has no map of stride {missing[0]}, which this row needs.")
    return [stage_of[2**level] for level in levels]
