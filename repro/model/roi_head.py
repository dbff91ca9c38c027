"""The Fast R-CNN head: classify each region of interest (RoI) and refine its box.

Shapes: N images, G objects, P proposals, R RoIs, K classes and D detections.
"""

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

_OBJECTS_AT_ONCE = 512  # bounds the size of an IoU table on crowded images


class Objects(NamedTuple):
    """What N images hold. Each image's objects are padded to G with empty boxes."""

    boxes: Tensor  # [N, G, 4]
    labels: Tensor  # [N, G]
    draw_order: Tensor  # [N, G + P] a random number for each candidate RoI; the lowest are sampled


class RoiSamples(NamedTuple):
    """The R regions that each image's loss reads, foreground first."""

    candidates: Tensor  # [N, R] their numbers, among the objects followed by the proposals
    boxes: Tensor  # [N, R, 4]
    labels: Tensor  # [N, R] K for background
    targets: Tensor  # [N, R, 4] zero for background
    used: Tensor  # [N, R] False once an image has run out of candidates


class RoiHead(nn.Module):
    offset_scales: Tensor

    def __init__(self, recipe: Recipe, class_count: int, channels: int | None = None) -> None:
        super().__init__()
        self.settings = recipe.roi
        self.class_count = class_count
        self.images_per_loss = recipe.train.images_per_loss
        self.pooling = RoiPooling(recipe)
        if recipe.roi.head == "conv5":
            width = recipe.backbone.channels(5)
            self.layer4 = stage(recipe.backbone, 5)
        else:
            width = recipe.roi.fc_width
            self.fc1 = nn.Linear(
                (channels or recipe.head_channels) * recipe.roi.pooled_side**2, width
            )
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
            pooled = pooled.contiguous(memory_format=torch.channels_last)
            hidden = self.layer4(pooled).mean(dim=(2, 3))
        else:
            hidden = pooled.flatten(1)
            for layer in (self.fc1, self.fc2):
                hidden = linear(hidden, layer.weight, layer.bias).relu()
        logits = widened(self.classes(hidden)).unflatten(0, boxes.shape[:2])
        offsets = widened(self.offsets(hidden)).unflatten(0, boxes.shape[:2])
        return logits, offsets.unflatten(2, (-1, 4))

    def sample(self, proposals: Tensor, objects: Objects) -> RoiSamples:
        """Draw foreground up to its share and fill up with background.

        The candidates are the objects and the `proposals` [N, P, 4]. Shapes do not depend on the
        values, so that this can be compiled.
        """
        settings = self.settings
        candidates = torch.cat([objects.boxes, proposals], dim=1)
        # An object's best IoU is 1, with itself. That saves a table of objects by objects.
        proposal_iou, _ = _best_objects(proposals, objects.boxes)
        best_iou = F.pad(proposal_iou, (objects.boxes.shape[1], 0), value=1)

        shuffled = objects.draw_order.argsort(dim=1)
        is_present = present(candidates).gather(1, shuffled)
        is_foreground = is_present & (best_iou.gather(1, shuffled) >= settings.positive_iou)
        is_background = is_present & ~is_foreground

        # The first of each kind, in the shuffled order, fill its quota.
        foreground_quota = int(settings.samples * settings.positive_fraction)
        foreground = is_foreground & (is_foreground.cumsum(1) <= foreground_quota)
        background_quota = settings.samples - foreground.sum(1, keepdim=True)
        background = is_background & (is_background.cumsum(1) <= background_quota)

        priority = 2 * foreground + background
        drawn = priority.argsort(dim=1, descending=True, stable=True)[:, : settings.samples]
        numbers = shuffled.gather(1, drawn)
        foreground = foreground.gather(1, drawn)
        background = background.gather(1, drawn)

        boxes = candidates.take_along_dim(numbers[..., None], dim=1)
        _, matches = _best_objects(boxes, objects.boxes)
        matched_boxes = objects.boxes.take_along_dim(matches[..., None], dim=1)
        targets = encode(boxes, matched_boxes) / self.offset_scales
        return RoiSamples(
            candidates=numbers,
            boxes=boxes,
            labels=objects.labels.gather(1, matches).where(foreground, self.class_count),
            targets=targets.where(foreground[..., None], 0),
            used=foreground | background,
        )

    def losses(
        self, features: dict[int, Tensor], samples: RoiSamples, sizes: Tensor
    ) -> dict[str, Tensor]:
        """Each is a mean over the RoIs of a group of images, summed over the groups."""
        logits, offsets = self(features, samples.boxes, sizes)
        group_count = len(logits) // self.images_per_loss
        used = samples.used.view(group_count, -1).to(logits)
        weights = (used / used.sum(dim=1, keepdim=True).clamp(min=1)).view_as(samples.used)

        # Only the true class's offsets are trained. Background reads the last's, at no weight.
        is_foreground = samples.labels < self.class_count
        true_class = samples.labels.clamp(max=self.class_count - 1)
        offsets = offsets.take_along_dim(true_class[..., None, None], dim=2)[:, :, 0]

        class_loss = F.cross_entropy(logits.transpose(1, 2), samples.labels, reduction="none")
        box_loss = F.smooth_l1_loss(
            offsets,
            samples.targets.to(offsets),
            beta=self.settings.smooth_l1_beta,
            reduction="none",
        ).sum(dim=2)
        return {
            "roi_class": (class_loss * weights).sum(),
            "roi_box": (box_loss * is_foreground * weights).sum(),
        }

    def detect(
        self, features: dict[int, Tensor], proposals: Tensor, sizes: Tensor
    ) -> list[tuple[Tensor, ...]]:
        """Each image's boxes [D, 4], scores [D] and labels [D], best first."""
        logits, offsets = self(features, proposals, sizes)
        return [
            self._detect_in_image(proposals[image], logits[image], offsets[image], sizes[image])
            for image in range(len(proposals))
        ]

    def _detect_in_image(
        self, proposals: Tensor, logits: Tensor, offsets: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        class_scores = logits.softmax(dim=1)[:, :-1]
        is_candidate = (class_scores > self.settings.score_floor) & present(proposals)[:, None]
        rois, labels = is_candidate.nonzero(as_tuple=True)
        boxes = decode(proposals[rois], offsets[rois, labels] * self.offset_scales, size)
        scores = class_scores[rois, labels]
        kept = best_after_nms(
            boxes, scores, labels, self.settings.nms_iou, self.settings.detections
        )
        return boxes[kept], scores[kept], labels[kept]


def _best_objects(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `boxes` [N, R, 4], its best IoU with `objects` [N, G, 4] and the first object
    that has it, both [N, R]."""
    pieces = objects.split(_OBJECTS_AT_ONCE, dim=1)
    best_iou, best_object = box_iou(boxes, pieces[0]).max(dim=2)
    for number, piece in enumerate(pieces[1:], start=1):
        iou, position = box_iou(boxes, piece).max(dim=2)
        best_object = torch.where(iou > best_iou, number * _OBJECTS_AT_ONCE + position, best_object)
        best_iou = best_iou.maximum(iou)
    return best_iou, best_object
