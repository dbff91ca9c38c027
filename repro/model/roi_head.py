"""The Fast R-CNN head: classify each region of interest and refine its box."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from repro.kernels.convolution import linear
from repro.model.backbone import stage
from repro.model.boxes import best_after_nms, decode, encode, present, widened
from repro.model.roi_pooling import RoiPooling
from repro.settings.recipe import Recipe


class Objects(NamedTuple):
    """What N images hold, for the RoI head. Each image's objects are padded to G with empty boxes."""

    boxes: Tensor  # [N, G, 4]
    labels: Tensor  # [N, G]
    draw_order: (
        Tensor  # [N, G + proposals] a random number for each candidate RoI; the lowest are sampled
    )


class RoiSamples(NamedTuple):
    """The R regions that each image's loss reads, foreground first."""

    candidates: Tensor  # [N, R] their numbers, among the objects followed by the proposals
    boxes: Tensor  # [N, R, 4]
    labels: Tensor  # [N, R] K for background
    targets: Tensor  # [N, R, 4] zero for background
    used: Tensor  # [N, R] False once an image has run out of candidates


class RoiHead(nn.Module):
    offset_scales: Tensor

    def __init__(self, recipe: Recipe, class_count: int) -> None:
        super().__init__()
        self.settings, self.class_count = recipe.roi, class_count
        self.images_per_loss = recipe.train.images_per_loss
        self.pooling = RoiPooling(recipe)
        if recipe.roi.head == "conv5":
            self.layer4, width = stage(recipe.backbone, 5), recipe.backbone.channels(5)
        else:
            width = recipe.roi.fc_width
            self.fc1 = nn.Linear(recipe.head_channels * recipe.roi.pooled_side**2, width)
            self.fc2 = nn.Linear(width, width)
        self.classes = nn.Linear(width, class_count + 1)  # background comes last
        self.offsets = nn.Linear(width, 4 * class_count)
        self.register_buffer(
            "offset_scales", torch.tensor(recipe.roi.offset_scales), persistent=False
        )

    def forward(
        self, features: dict[int, Tensor], boxes: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Class logits [N, R, K + 1] and offsets [N, R, K, 4] for the boxes [N, R, 4]."""
        pooled = self.pooling(features, boxes, sizes)
        if self.settings.head == "conv5":
            hidden = self.layer4(pooled.contiguous(memory_format=torch.channels_last)).mean(
                dim=(2, 3)
            )
        else:
            hidden = pooled.flatten(1)
            for layer in (self.fc1, self.fc2):
                hidden = linear(hidden, layer.weight, layer.bias).relu()
        logits, offsets = (
            widened(layer(hidden)).unflatten(0, boxes.shape[:2])
            for layer in (self.classes, self.offsets)
        )
        return logits, offsets.unflatten(2, (-1, 4))

    def sample(self, proposals: Tensor, objects: Objects) -> RoiSamples:
        """Draw foreground up to its share and fill up with background. The objects are candidates too."""
        settings, shuffled = self.settings, objects.draw_order.argsort(dim=1)
        candidates = torch.cat([objects.boxes, proposals], dim=1).take_along_dim(
            shuffled[..., None], dim=1
        )
        iou, match = box_iou(candidates, objects.boxes).max(dim=2)
        is_foreground = present(candidates) & (iou >= settings.positive_iou)
        is_background = present(candidates) & ~is_foreground
        foreground = is_foreground & (
            is_foreground.cumsum(1) <= int(settings.samples * settings.positive_fraction)
        )
        background = is_background & (
            is_background.cumsum(1) <= settings.samples - foreground.sum(1, keepdim=True)
        )

        drawn = (2 * foreground + background).argsort(dim=1, descending=True, stable=True)[
            :, : settings.samples
        ]
        shuffled, match, foreground, background = (
            column.gather(1, drawn) for column in (shuffled, match, foreground, background)
        )
        boxes = candidates.take_along_dim(drawn[..., None], dim=1)
        targets = (
            encode(boxes, objects.boxes.take_along_dim(match[..., None], dim=1))
            / self.offset_scales
        )
        labels = objects.labels.gather(1, match).where(foreground, self.class_count)
        return RoiSamples(
            shuffled,
            boxes,
            labels,
            targets.where(foreground[..., None], 0),
            foreground | background,
        )

    def losses(
        self, features: dict[int, Tensor], samples: RoiSamples, sizes: Tensor
    ) -> dict[str, Tensor]:
        logits, offsets = self(features, samples.boxes, sizes)
        by_group = samples.used.view(len(logits) // self.images_per_loss, -1).to(logits)
        weights = (by_group / by_group.sum(dim=1, keepdim=True).clamp(min=1)).view_as(samples.used)

        own_class = samples.labels.clamp(max=self.class_count - 1)[..., None, None]
        offsets, beta = (
            offsets.take_along_dim(own_class, dim=2)[:, :, 0],
            self.settings.smooth_l1_beta,
        )
        class_loss = F.cross_entropy(logits.transpose(1, 2), samples.labels, reduction="none")
        box_loss = F.smooth_l1_loss(
            offsets, samples.targets.to(offsets), beta=beta, reduction="none"
        ).sum(dim=2)
        return {
            "roi_class": (class_loss * weights).sum(),
            "roi_box": (box_loss * (samples.labels < self.class_count) * weights).sum(),
        }

    def detect(
        self, features: dict[int, Tensor], proposals: Tensor, sizes: Tensor
    ) -> list[tuple[Tensor, ...]]:
        """Each image's boxes [D, 4], scores [D] and labels [D], best first."""
        found: list[tuple[Tensor, ...]] = []
        for rois, size, logits, offsets in zip(
            proposals, sizes, *self(features, proposals, sizes), strict=True
        ):
            scores = logits.softmax(dim=1)[:, :-1]
            roi, labels = ((scores > self.settings.score_floor) & present(rois)[:, None]).nonzero(
                as_tuple=True
            )
            boxes, scores = (
                decode(rois[roi], offsets[roi, labels] * self.offset_scales, size),
                scores[roi, labels],
            )
            kept = best_after_nms(
                boxes, scores, labels, self.settings.nms_iou, self.settings.detections
            )
            found.append((boxes[kept], scores[kept], labels[kept]))
        return found
