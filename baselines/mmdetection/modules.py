"""The few model parts that the paper needs and stock MMDetection lacks."""

from typing import Any

import mmcv.ops
import torch.nn.functional as F
import torchvision
from mmdet.models import FPN, ResLayer, ResNet
from mmdet.models.layers import ResLayer as Stage
from mmdet.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class AblatedFPN(FPN):
    """The FPN without its top-down path, laterals or some outputs, or frozen. Index 0 is P2."""

    def __init__(
        self,
        in_channels: list[int],
        out_channels: int,
        outputs: list[int],
        top_down: bool,
        lateral: bool,
        frozen: bool,
    ) -> None:
        super().__init__(in_channels, out_channels, num_outs=len(in_channels))
        self.outputs = outputs
        self.top_down = top_down
        self.top = len(in_channels) - 1
        self.smoothed = {min(index, self.top) for index in outputs}
        for index in range(len(in_channels)):
            if index not in self.smoothed:
                self.fpn_convs[index] = nn.Identity()
            if index < min(self.smoothed) or (not lateral and index < self.top):
                self.lateral_convs[index] = nn.Identity()
        self.requires_grad_(not frozen)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        merged: dict[int, Tensor] = {}
        for index in range(self.top, min(self.smoothed) - 1, -1):
            parts = []
            if not isinstance(self.lateral_convs[index], nn.Identity):
                parts.append(self.lateral_convs[index](inputs[index]))
            if self.top_down and index < self.top:
                parts.append(
                    F.interpolate(
                        merged[index + 1], size=inputs[index].shape[2:], **self.upsample_cfg
                    )
                )
            merged[index] = sum(parts[1:], parts[0])
        maps = {index: self.fpn_convs[index](merged[index]) for index in self.smoothed}
        return tuple(
            maps[i] if i <= self.top else F.max_pool2d(maps[self.top], 1, stride=2)
            for i in self.outputs
        )


@MODELS.register_module()
class NarrowResLayer(ResLayer):
    """The conv5 head of a backbone that is not 64 channels wide, which the stock one assumes."""

    def __init__(
        self, base_channels: int, depth: int, style: str, norm_cfg: dict[str, Any], norm_eval: bool
    ) -> None:
        super().__init__(depth, style=style, norm_cfg=norm_cfg, norm_eval=norm_eval)
        block, counts = ResNet.arch_settings[depth]
        inputs, planes = 4 * base_channels * block.expansion, 8 * base_channels
        self.layer4 = Stage(
            block, inputs, planes, counts[3], stride=2, style=style, norm_cfg=norm_cfg
        )


class CaffeRoIPool(torchvision.ops.RoIPool):
    """The paper's operator. mmcv's RoIPool cuts its bins differently, and has no CPU kernel."""

    def __init__(self, output_size: int, spatial_scale: float) -> None:
        super().__init__((output_size, output_size), spatial_scale)


mmcv.ops.CaffeRoIPool = CaffeRoIPool  # RoI extractors look their layer up there
