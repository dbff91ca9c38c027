"""The region proposal network: its loss at the sampled anchors, and proposals from all of them."""

from functools import lru_cache
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.data.geometry import Size
from repro.model.anchors import AnchorGrid
from repro.model.boxes import best_after_nms, decode, encode, present, widened
from repro.model.convolution import Conv
from repro.settings.recipe import Recipe


class AnchorSamples(NamedTuple):
    """The S anchors that a batch's loss reads. Both they and their cells are padded with spare slots of zeros."""

    cells: dict[
        int, Tensor
    ]  # level -> [U on that level, 3] image, row and column of the distinct cells
    places: Tensor  # [S] among the A anchors of each of those cells, level after level
    positive: Tensor  # [S] bool
    anchors: Tensor  # [S, 4]
    objects: Tensor  # [S, 4] the box that a positive is to predict
    weights: Tensor  # [S] one over the number of samples in its group of images


class Head(nn.Module):
    def __init__(self, channels: int, anchors_per_cell: int) -> None:
        super().__init__()
        self.hidden = Conv(channels, channels, 3)
        self.objectness = Conv(channels, anchors_per_cell, 1)
        self.offsets = Conv(channels, 4 * anchors_per_cell, 1)

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor]:
        """A whole map [N, C, H, W] to logits [N, H * W * A] and offsets [N, H * W * A, 4]."""
        logits, offsets = self._outputs(self.hidden(feature).permute(0, 2, 3, 1).flatten(0, 2))
        return logits.view(len(feature), -1), offsets.view(len(feature), -1, 4)

    def at_cells(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Patches [U, 3, 3, C] to the logits [U * A] and offsets [U * A, 4] of their middle cells."""
        return self._outputs(self.hidden.at_cells(patches))

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.relu_()
        logits, offsets = self.objectness.at_cells(hidden), self.offsets.at_cells(hidden)
        return widened(logits).flatten(), widened(offsets).reshape(-1, 4)


class RPN(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.settings = recipe, recipe.rpn
        names = ["shared"] if recipe.rpn.shared_head else map(str, recipe.rpn.levels)
        self.heads = nn.ModuleDict(
            {name: Head(recipe.head_channels, recipe.anchors_per_cell) for name in names}
        )

    def head(self, level: int) -> Head:
        return cast(Head, self.heads["shared" if self.settings.shared_head else str(level)])

    def losses(self, patches: dict[int, Tensor], samples: AnchorSamples) -> dict[str, Tensor]:
        """The loss, from the 3x3 patch [U, 3, 3, C] around each sampled cell: all that the head sees there."""
        if self.settings.shared_head:  # one large matrix product is quicker than one for each level
            patches = {min(patches): torch.cat(list(patches.values()))}
        outputs = [self.head(level).at_cells(patch) for level, patch in patches.items()]
        logits, offsets = (
            torch.cat(column)[samples.places] for column in zip(*outputs, strict=True)
        )

        targets = (
            encode(samples.anchors, samples.objects)
            .where(samples.positive[:, None], 0)
            .to(offsets.dtype)
        )
        class_loss = F.binary_cross_entropy_with_logits(
            logits, samples.positive.to(logits), reduction="none"
        )
        box_loss = F.smooth_l1_loss(
            offsets, targets, beta=self.settings.smooth_l1_beta, reduction="none"
        )
        return {
            "rpn_class": (class_loss * samples.weights).sum(),
            "rpn_box": (box_loss.sum(dim=1) * samples.positive * samples.weights).sum(),
        }

    def forward(
        self, features: dict[int, Tensor], sizes: list[Size]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's proposals [R, 4] and their scores [R], best first. `sizes` are those before padding."""
        padded = self.propose(
            features, torch.tensor(sizes, device=features[self.settings.levels[0]].device)
        )
        return [
            (boxes[present(boxes)], scores[present(boxes)])
            for boxes, scores in zip(*padded, strict=True)
        ]

    @torch.no_grad()
    def propose(
        self, features: dict[int, Tensor], sizes: Tensor, for_training: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Proposals [N, R, 4] and their scores [N, R], best first and padded with empty boxes."""
        rpn, candidates = self.settings, {}
        for level in rpn.levels:
            logits, offsets = self.head(level)(features[level])
            # Stable, unlike `topk`: of equal scores, which upsampling makes common, the first anchor wins.
            logits, best = logits.sort(descending=True, stable=True)
            best = best[:, : rpn.train_candidates if for_training else rpn.test_candidates]
            candidates[level] = (
                logits[:, : best.shape[1]],
                offsets.take_along_dim(best[..., None], dim=1),
                best,
            )
        height, width = (side << rpn.levels[0] for side in features[rpn.levels[0]].shape[2:])
        count = rpn.train_proposals if for_training else rpn.test_proposals
        return self._suppress(candidates, (height, width), sizes, count)

    @torch.compiler.disable  # NMS reads back to the host, so a compiled step breaks here
    def _suppress(
        self,
        candidates: dict[int, tuple[Tensor, Tensor, Tensor]],
        canvas: Size,
        sizes: Tensor,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        per_level = [
            (logits, offsets, anchors[best], torch.full_like(best, level))
            for (level, (logits, offsets, best)), anchors in zip(
                candidates.items(), _anchors(self.recipe, canvas, sizes.device), strict=True
            )
        ]
        logits, offsets, anchors, levels = (
            torch.cat(column, dim=1) for column in zip(*per_level, strict=True)
        )
        boxes = decode(anchors, offsets, sizes[:, None])
        proposals, scores = (
            boxes.new_zeros(len(boxes), count, 4),
            logits.new_zeros(len(boxes), count),
        )
        for image, visible in enumerate(present(boxes)):
            own_boxes, own_logits, own_levels = (
                column[image, visible] for column in (boxes, logits, levels)
            )
            kept = best_after_nms(own_boxes, own_logits, own_levels, self.settings.nms_iou, count)
            proposals[image, : len(kept)], scores[image, : len(kept)] = (
                own_boxes[kept],
                own_logits[kept].sigmoid(),
            )
        return proposals, scores


@lru_cache(maxsize=16)
def _anchors(recipe: Recipe, canvas: Size, device: torch.device) -> tuple[Tensor, ...]:
    """Each level's anchors [cells * A, 4]."""
    grid = AnchorGrid(recipe, canvas)
    return torch.from_numpy(grid.all_boxes()).to(device).tensor_split(grid.starts[1:-1].tolist())
