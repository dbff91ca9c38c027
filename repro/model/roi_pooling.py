"""Give each region of interest a pyramid level, and pool a fixed grid of features from it."""

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align, roi_pool

from repro.kernels import sparse_pooling
from repro.kernels.convolution import eager_on_cpu
from repro.model.boxes import widened
from repro.settings.recipe import Recipe

_IMAGENET_SIDE = 224
_NUDGE = 2.5e-7  # a side exactly on a boundary belongs to the coarser level, however its square root rounds
_NOWHERE = -1e4  # a corner that no map reaches


class RoiPooling(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.settings = recipe.roi
        self.canonical_side = _IMAGENET_SIDE * recipe.input.object_scale

    def levels(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        """[N, R] The level of each box [N, R, 4] in images of `sizes` [N, 2], whichever level proposed it."""
        side = (boxes[..., 2:] - boxes[..., :2]).prod(dim=-1).sqrt()
        if self.settings.level_rule == "paper":
            level = torch.floor(4 + torch.log2(side / self.canonical_side + _NUDGE))
        else:
            level = torch.ceil(5 + torch.log2(side / sizes.amin(dim=1, keepdim=True)))
        return level.clamp(self.settings.levels[0], self.settings.levels[-1]).long()

    def forward(self, features: dict[int, Tensor], boxes: Tensor, sizes: Tensor) -> Tensor:
        """[N * R, C, side, side] for the boxes [N, R, 4]."""
        levels, side = self.levels(boxes, sizes).flatten(), self.settings.pooled_side
        images = torch.arange(len(boxes), device=boxes.device).repeat_interleave(boxes.shape[1])
        maps = {level: widened(features[level]) for level in self.settings.levels}
        boxes = boxes.flatten(0, 1).to(maps[self.settings.levels[0]].dtype)
        takes_maximum = self.settings.pooling == "max"

        if eager_on_cpu(boxes):
            pool = sparse_pooling.roi_pool if takes_maximum else sparse_pooling.roi_align
            parts = [
                pool(maps[k], images[levels == k], boxes[levels == k] / 2**k, side) for k in maps
            ]
            in_order = torch.cat(parts).index_select(0, levels.argsort(stable=True).argsort())
            return in_order.permute(0, 3, 1, 2)

        # To keep shapes fixed, every level gets every box. Those of other levels pool zeros, at almost no cost.
        parts = []
        for level, feature in maps.items():
            rois = torch.cat(
                [images[:, None], boxes.where((levels == level)[:, None], _NOWHERE)], dim=1
            )
            arguments = feature, rois, side, 2.0**-level
            parts.append(
                roi_pool(*arguments) if takes_maximum else roi_align(*arguments, aligned=True)
            )
        return sum(parts[1:], parts[0])
