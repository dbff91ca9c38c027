"""The region proposal network: its loss at the sampled anchors, and proposals from all anchors."""

from functools import lru_cache
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.data.geometry import Size
from repro.kernels.ranking import best_first
from repro.model.anchors import AnchorGrid
from repro.model.boxes import best_after_nms, decode, encode, present, widened
from repro.model.convolution import Conv
from repro.model.patches import take
from repro.settings.recipe import Recipe
from repro.user_code.parts import own_head


class AnchorSamples(NamedTuple):
    """The S anchors that a batch's loss reads. They and their cells are padded with zeros."""

    cells: dict[int, Tensor]  # level -> [U, 3] image, row and column of its distinct cells
    places: Tensor  # [S] among the A anchors of each of those cells, level after level
    positive: Tensor  # [S] bool
    anchors: Tensor  # [S, 4]
    objects: Tensor  # [S, 4] the box that a positive is to predict
    weights: Tensor  # [S] one over the number of samples in its group of images


class Candidates(NamedTuple):
    """The R boxes of each image that go into NMS."""

    logits: Tensor  # [N, R]
    offsets: Tensor  # [N, R, 4]
    anchors: Tensor  # [N, R] their numbers
    levels: Tensor  # [N, R]
    sizes: Tensor  # [N, 2] of the images
    canvas: Size


class Proposals(NamedTuple):
    """The R boxes of each image that come out of NMS, best first and padded with empty boxes."""

    boxes: Tensor  # [N, R, 4]
    scores: Tensor  # [N, R]
    levels: Tensor  # [N, R] of their anchors


class Head(nn.Module):
    def __init__(self, channels: int, anchors_per_cell: int) -> None:
        super().__init__()
        self.hidden = Conv(channels, channels, 3)
        self.objectness = Conv(channels, anchors_per_cell, 1)
        self.offsets = Conv(channels, 4 * anchors_per_cell, 1)

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor]:
        """A whole map [N, C, H, W] to logits [N, A, H, W] and offsets [N, A * 4, H, W]."""
        hidden = self.hidden(feature).permute(0, 2, 3, 1)
        logits, offsets = self._outputs(hidden.flatten(0, 2))
        shape = (*hidden.shape[:3], -1)
        return logits.view(shape).permute(0, 3, 1, 2), offsets.view(shape).permute(0, 3, 1, 2)

    def at_cells(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Patches [U, 3, 3, C] to their middle cells' logits [U * A] and offsets [U * A, 4]."""
        return self._outputs(self.hidden.at_cells(patches))

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.relu_()
        logits = self.objectness.at_cells(hidden)
        offsets = self.offsets.at_cells(hidden)
        return widened(logits).flatten(), widened(offsets).reshape(-1, 4)


class RPN(nn.Module):
    def __init__(self, recipe: Recipe, channels: int | None = None) -> None:
        super().__init__()
        self.recipe = recipe
        self.settings = recipe.rpn
        channels = channels or recipe.head_channels
        self.heads = nn.ModuleDict()
        for name in recipe.rpn.head_names:
            if recipe.rpn.head_module:
                self.heads[name] = own_head(recipe, channels)
            else:
                self.heads[name] = Head(channels, recipe.anchors_per_cell)

    def head(self, level: int) -> Head:
        return cast(Head, self.heads["shared" if self.settings.shared_head else str(level)])

    def losses(self, patches: dict[int, Tensor], samples: AnchorSamples) -> dict[str, Tensor]:
        """From the patch [U, 3, 3, C] around each sampled cell, which is all that the head sees."""
        if self.settings.shared_head:  # one large matrix product is quicker than one for each level
            patches = {min(patches): torch.cat(list(patches.values()))}
        outputs = [self.head(level).at_cells(patch) for level, patch in patches.items()]
        return self._losses(outputs, samples)

    def dense_losses(
        self, features: dict[int, Tensor], samples: AnchorSamples
    ) -> dict[str, Tensor]:
        """The same from whole maps, for a head that may look further than 3x3 cells."""
        outputs = []
        for level, cells in samples.cells.items():
            logits, offsets = map(widened, self.head(level)(features[level]))
            outputs.append((take(logits, cells).flatten(), take(offsets, cells).view(-1, 4)))
        return self._losses(outputs, samples)

    def _losses(
        self, outputs: list[tuple[Tensor, Tensor]], samples: AnchorSamples
    ) -> dict[str, Tensor]:
        """From the logits [U * A] and offsets [U * A, 4] at the cells, level after level."""
        logits = torch.cat([logits for logits, _ in outputs])[samples.places]
        offsets = torch.cat([offsets for _, offsets in outputs])[samples.places]

        labels = samples.positive.to(logits)
        class_loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        targets = encode(samples.anchors, samples.objects)
        targets = targets.where(samples.positive[:, None], 0).to(offsets.dtype)
        beta = self.settings.smooth_l1_beta
        box_loss = F.smooth_l1_loss(offsets, targets, beta=beta, reduction="none").sum(dim=1)
        return {
            "rpn_class": (class_loss * samples.weights).sum(),
            "rpn_box": (box_loss * samples.positive * samples.weights).sum(),
        }

    def forward(
        self, features: dict[int, Tensor], sizes: list[Size]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's proposals [R, 4] and scores [R], best first. `sizes` are without padding."""
        device = features[self.settings.levels[0]].device
        boxes, scores, _ = self.propose(features, torch.tensor(sizes, device=device))
        return [
            (boxes[image, real], scores[image, real]) for image, real in enumerate(present(boxes))
        ]

    def propose(
        self, features: dict[int, Tensor], sizes: Tensor, for_training: bool = False
    ) -> Proposals:
        return self.suppress(self.candidates(features, sizes, for_training), for_training)

    @torch.no_grad()
    def candidates(
        self, features: dict[int, Tensor], sizes: Tensor, for_training: bool = False
    ) -> Candidates:
        """The best boxes of each level."""
        settings = self.settings
        count = settings.train_candidates if for_training else settings.test_candidates
        per_level = []
        first_anchor = 0
        for level in settings.levels:
            logits, offsets = map(widened, self.head(level)(features[level]))
            logits = logits.permute(0, 2, 3, 1).flatten(1)  # in the order of the anchors
            offsets = offsets.permute(0, 2, 3, 1).reshape(len(logits), -1, 4)
            best = best_first(logits, count)
            offsets = offsets.take_along_dim(best[..., None], dim=1)
            levels = torch.full_like(best, level)
            per_level.append((logits.gather(1, best), offsets, first_anchor + best, levels))
            first_anchor += logits.shape[1]
        logits, offsets, anchors, levels = (
            torch.cat(column, dim=1) for column in zip(*per_level, strict=True)
        )
        finest = settings.levels[0]
        height, width = features[finest].shape[2:]
        return Candidates(
            logits, offsets, anchors, levels, sizes, (height << finest, width << finest)
        )

    @torch.compiler.disable  # NMS reads back to the host, so a compiled step breaks here
    def suppress(self, candidates: Candidates, for_training: bool = False) -> Proposals:
        """NMS within each level, and then the best of all levels."""
        settings = self.settings
        count = settings.train_proposals if for_training else settings.test_proposals
        logits, offsets, anchors, levels, sizes, canvas = candidates
        anchor_boxes = _anchors(self.recipe, canvas, sizes.device)[anchors]
        boxes = decode(anchor_boxes, offsets, sizes[:, None])

        shape = len(boxes), count
        proposals = Proposals(
            boxes.new_zeros(*shape, 4), logits.new_zeros(shape), levels.new_zeros(shape)
        )
        for image, is_visible in enumerate(present(boxes)):
            visible = is_visible.nonzero()[:, 0]
            of_image = boxes[image, visible], logits[image, visible], levels[image, visible]
            kept = visible[best_after_nms(*of_image, self.settings.nms_iou, count)]
            proposals.boxes[image, : len(kept)] = boxes[image, kept]
            proposals.scores[image, : len(kept)] = logits[image, kept].sigmoid()
            proposals.levels[image, : len(kept)] = levels[image, kept]
        return proposals


@lru_cache(maxsize=16)
def _anchors(recipe: Recipe, canvas: Size, device: torch.device) -> Tensor:
    """[anchors, 4] of all levels."""
    return torch.from_numpy(AnchorGrid(recipe, canvas).all_boxes()).to(device)
