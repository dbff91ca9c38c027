"""Give each region of interest a pyramid level, and pool a fixed grid of features from it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align, roi_pool

from repro.kernels import sparse_pooling
from repro.kernels.convolution import eager_on_cpu
from repro.model.boxes import widened
from repro.settings.recipe import Recipe

_IMAGENET_SIDE = 224
_MOST_POOLED_VALUES = 1 << 30  # in one call: torchvision's CUDA kernels index with 32 bits
_NUDGE = 2.5e-7  # a side on a boundary belongs to the coarser level, however its root rounds
_NOWHERE = -1e4  # a corner that no map reaches


class RoiPooling(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.settings = recipe.roi
        self.canonical_side = _IMAGENET_SIDE * recipe.input.object_scale

    def levels(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        """[N, R] The level of each box [N, R, 4] in images of `sizes` [N, 2]."""
        side = (boxes[..., 2:] - boxes[..., :2]).prod(dim=-1).sqrt()
        if self.settings.level_rule == "paper":
            level = torch.floor(4 + torch.log2(side / self.canonical_side + _NUDGE))
        else:
            level = torch.ceil(5 + torch.log2(side / sizes.amin(dim=1, keepdim=True)))
        return level.clamp(self.settings.levels[0], self.settings.levels[-1]).long()

    def forward(self, features: dict[int, Tensor], boxes: Tensor, sizes: Tensor) -> Tensor:
        """[N * R, C, side, side] for the boxes [N, R, 4]."""
        maps: dict[int, Tensor] = {
            level: widened(features[level]) for level in self.settings.levels
        }
        levels = self.levels(boxes, sizes).flatten()
        images = torch.arange(len(boxes), device=boxes.device).repeat_interleave(boxes.shape[1])
        boxes = boxes.flatten(0, 1).to(maps[self.settings.levels[0]].dtype)
        if eager_on_cpu(boxes):
            return self._pool_level_by_level(maps, images, boxes, levels)
        return self._pool_with_fixed_shapes(maps, images, boxes, levels)

    def _pool_level_by_level(
        self, maps: dict[int, Tensor], images: Tensor, boxes: Tensor, levels: Tensor
    ) -> Tensor:
        takes_maximum = self.settings.pooling == "max"
        pool = sparse_pooling.roi_pool if takes_maximum else sparse_pooling.roi_align
        parts = []
        for level, feature in maps.items():
            chosen = levels == level
            in_cells = boxes[chosen] / 2**level
            parts.append(pool(feature, images[chosen], in_cells, self.settings.pooled_side))
        original_order = levels.argsort(stable=True).argsort()
        pooled = torch.cat(parts)
        # As an embedding, whose gradient is copied by whole rows.
        reordered = F.embedding(original_order, pooled.flatten(1)).view_as(pooled)
        return reordered.permute(0, 3, 1, 2)

    def _pool_with_fixed_shapes(
        self, maps: dict[int, Tensor], images: Tensor, boxes: Tensor, levels: Tensor
    ) -> Tensor:
        """Every level gets every box. Those of other levels pool zeros, at almost no cost."""
        pool = roi_pool if self.settings.pooling == "max" else partial(roi_align, aligned=True)
        side = self.settings.pooled_side
        parts = []
        for level, feature in maps.items():
            of_level = boxes.where((levels == level)[:, None], _NOWHERE)
            rois = torch.cat([images[:, None], of_level], dim=1)
            chunks = rois.split(_MOST_POOLED_VALUES // (feature.shape[1] * side * side))
            parts.append(torch.cat([pool(feature, chunk, side, 2.0**-level) for chunk in chunks]))
        return sum(parts[1:], parts[0])
