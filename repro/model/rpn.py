"""The region proposal network: its loss at the sampled anchors, and proposals from all of them."""

from functools import lru_cache
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.data.geometry import Size
from repro.model.anchors import AnchorGrid
from repro.model.boxes import best_after_nms, decode, encode, widened
from repro.model.patches import convolve, weight_and_bias
from repro.recipe import Recipe


class AnchorSamples(NamedTuple):
    """The S anchors that a batch's loss reads, level by level."""

    cells: dict[int, Tensor]  # level -> [S on that level, 3] image, row, column
    shapes: Tensor  # [S] which of its cell's anchors
    positive: Tensor  # [S] bool
    anchors: Tensor  # [S, 4]
    objects: Tensor  # [S, 4] the box to predict; a negative's own
    weights: Tensor  # [S] one over the number of samples in its group of images; zero for a spare slot


class Head(nn.Module):
    def __init__(self, channels: int, anchors_per_cell: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(channels, channels, 3, padding=1)
        self.objectness = nn.Conv2d(channels, anchors_per_cell, 1)
        self.offsets = nn.Conv2d(channels, 4 * anchors_per_cell, 1)

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor]:
        """A whole map [N, C, H, W] to logits [N, H * W * A] and offsets [N, H * W * A, 4]."""
        return self._outputs(self.hidden(feature).permute(0, 2, 3, 1))

    def at_cells(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Patches [S, 3, 3, C] to the logits [S, A] and offsets [S, A, 4] of their middle cells."""
        return self._outputs(convolve(patches, *weight_and_bias(self.hidden)))

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.relu()
        logits, offsets = (
            widened(convolve(hidden, *weight_and_bias(conv))) for conv in (self.objectness, self.offsets)
        )
        return logits.flatten(1), offsets.unflatten(3, (-1, 4)).flatten(1, 3)


class RPN(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.settings = recipe, recipe.rpn
        per_cell = len(recipe.anchors.ratios) * len(recipe.anchor_sizes(recipe.rpn.levels[0]))
        names = ["shared"] if recipe.rpn.shared_head else map(str, recipe.rpn.levels)
        self.heads = nn.ModuleDict({name: Head(recipe.head_channels, per_cell) for name in names})

    def head(self, level: int) -> Head:
        return cast(Head, self.heads["shared" if self.settings.shared_head else str(level)])

    def losses(self, patches: dict[int, Tensor], samples: AnchorSamples) -> dict[str, Tensor]:
        """The loss, from the 3x3 patch [S, 3, 3, C] around each sampled cell: all that the head sees there."""
        outputs = [self.head(level).at_cells(patch) for level, patch in patches.items()]
        logits, offsets = (torch.cat(column) for column in zip(*outputs, strict=True))
        sampled = torch.arange(len(logits), device=logits.device), samples.shapes
        logits, offsets = logits[sampled], offsets[sampled]

        targets = encode(samples.anchors, samples.objects).to(offsets.dtype)
        class_loss = F.binary_cross_entropy_with_logits(logits, samples.positive.to(logits), reduction="none")
        box_loss = F.smooth_l1_loss(offsets, targets, beta=self.settings.smooth_l1_beta, reduction="none")
        return {
            "rpn_class": (class_loss * samples.weights).sum(),
            "rpn_box": (box_loss.sum(dim=1) * samples.positive * samples.weights).sum(),
        }

    @torch.no_grad()
    def forward(
        self, features: dict[int, Tensor], sizes: list[Size], for_training: bool = False
    ) -> list[tuple[Tensor, Tensor]]:
        """Proposals [R, 4] and their scores [R], best first, for images of `sizes` before padding."""
        rpn = self.settings
        candidates = rpn.train_candidates if for_training else rpn.test_candidates
        wanted = rpn.train_proposals if for_training else rpn.test_proposals
        finest = features[rpn.levels[0]]
        canvas = finest.shape[2] << rpn.levels[0], finest.shape[3] << rpn.levels[0]

        per_level = []
        for level, anchors in zip(rpn.levels, _anchors(self.recipe, canvas, finest.device), strict=True):
            logits, offsets = self.head(level)(features[level])
            # Stable, unlike `topk`: of equal scores, which upsampling makes common, the first anchor wins.
            logits, best = (one[:, :candidates] for one in logits.sort(descending=True, stable=True))
            offsets = offsets.take_along_dim(best[..., None], dim=1)
            per_level.append((logits, offsets, anchors[best], torch.full_like(best, level)))
        columns = [torch.cat(column, dim=1) for column in zip(*per_level, strict=True)]

        proposals = []
        for size, logits, offsets, anchors, levels in zip(sizes, *columns, strict=True):
            boxes = decode(anchors, offsets, size)
            visible = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            boxes, logits = boxes[visible], logits[visible]
            kept = best_after_nms(boxes, logits, levels[visible], rpn.nms_iou, wanted)
            proposals.append((boxes[kept], logits[kept].sigmoid()))
        return proposals


@lru_cache(maxsize=16)
def _anchors(recipe: Recipe, canvas: Size, device: torch.device) -> tuple[Tensor, ...]:
    """Each level's anchors [cells * A, 4]."""
    grid = AnchorGrid(recipe, canvas)
    return torch.from_numpy(grid.all_boxes()).to(device).tensor_split(grid.starts[1:-1].tolist())
