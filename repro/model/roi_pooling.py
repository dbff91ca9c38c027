"""Give each region of interest a pyramid level, and pool a fixed grid of features from it."""

import torch
from torch import Tensor, nn
from torchvision.ops import box_area, roi_align, roi_pool

from repro.data.geometry import Size
from repro.model.boxes import widened
from repro.recipe import Recipe

_IMAGENET_SIDE = 224
_NUDGE = 2.5e-7  # a side exactly on a boundary belongs to the coarser level, however its square root rounds


class RoiPooling(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.settings = recipe.roi
        self.canonical_side = _IMAGENET_SIDE * recipe.input.object_scale

    def levels(self, boxes: Tensor, size: Size) -> Tensor:
        """[R] The level of each box [R, 4] in an image of `size`, whichever level proposed it."""
        side = box_area(boxes).sqrt()
        if self.settings.level_rule == "paper":
            level = torch.floor(4 + torch.log2(side / self.canonical_side + _NUDGE))
        else:
            level = torch.ceil(5 + torch.log2(side / min(size)))
        return level.clamp(self.settings.levels[0], self.settings.levels[-1]).long()

    def forward(self, features: dict[int, Tensor], boxes: list[Tensor], sizes: list[Size]) -> Tensor:
        """[R, C, side, side] for all images' boxes, in their order."""
        levels = torch.cat([self.levels(*image) for image in zip(boxes, sizes, strict=True)])
        rois = torch.cat([nn.functional.pad(one, (1, 0), value=image) for image, one in enumerate(boxes)])
        side, pooled = self.settings.pooled_side, []
        for level in self.settings.levels:
            feature = widened(features[level])
            arguments = feature, rois[levels == level].to(feature.dtype), side, 2.0**-level
            max_pooling = self.settings.pooling == "max"
            pooled.append(roi_pool(*arguments) if max_pooling else roi_align(*arguments, aligned=True))
        if len(pooled) == 1:
            return pooled[0]
        return torch.cat(pooled).index_select(0, levels.argsort(stable=True).argsort())
