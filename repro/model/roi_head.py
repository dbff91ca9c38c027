"""The Fast R-CNN head: classify each region of interest and refine its box."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from repro.data.geometry import Size
from repro.model.backbone import stage
from repro.model.boxes import best_after_nms, decode, encode, widened
from repro.model.patches import linear
from repro.model.roi_pooling import RoiPooling
from repro.recipe import Recipe


class Objects(NamedTuple):
    """What one image holds, for the RoI head."""

    boxes: Tensor  # [G, 4]
    labels: Tensor  # [G]
    lottery: Tensor  # [G + proposals] a random number for each candidate RoI; the lowest are sampled


class RoiSamples(NamedTuple):
    """The R regions that one image's loss reads, foreground first."""

    candidates: Tensor  # [R] their numbers, among the objects followed by the proposals
    boxes: Tensor  # [R, 4]
    labels: Tensor  # [R] K for background
    targets: Tensor  # [R, 4] zero for background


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
        self.register_buffer("offset_scales", torch.tensor(recipe.roi.offset_scales), persistent=False)

    def forward(self, features: dict[int, Tensor], boxes: list[Tensor], sizes: list[Size]) -> tuple[Tensor, Tensor]:
        """Class logits [R, K + 1] and offsets [R, K, 4] for all images' boxes."""
        pooled = self.pooling(features, boxes, sizes)
        if self.settings.head == "conv5":
            hidden = self.layer4(pooled.contiguous(memory_format=torch.channels_last)).mean(dim=(2, 3))
        else:
            hidden = pooled.flatten(1)
            for layer in (self.fc1, self.fc2):
                hidden = linear(hidden, layer.weight, layer.bias).relu()
        return widened(self.classes(hidden)), widened(self.offsets(hidden)).unflatten(1, (-1, 4))

    def sample(self, proposals: Tensor, objects: Objects) -> RoiSamples:
        """Draw foreground up to its share and fill up with background. The objects are candidates too."""
        candidates = torch.cat([objects.boxes, proposals])
        # One more column stands for "no object", so that an image may have none.
        iou, match = F.pad(box_iou(candidates, objects.boxes), (0, 1)).max(dim=1)
        shuffled = objects.lottery[: len(candidates)].argsort()
        is_foreground = iou[shuffled] >= self.settings.positive_iou
        foreground = shuffled[is_foreground][: int(self.settings.samples * self.settings.positive_fraction)]
        background = shuffled[~is_foreground][: self.settings.samples - len(foreground)]

        index, match = torch.cat([foreground, background]), match[foreground]
        labels = F.pad(objects.labels[match], (0, len(background)), value=self.class_count)
        targets = encode(candidates[foreground], objects.boxes[match]) / self.offset_scales
        return RoiSamples(index, candidates[index], labels, F.pad(targets, (0, 0, 0, len(background))))

    def losses(self, features: dict[int, Tensor], samples: list[RoiSamples], sizes: list[Size]) -> dict[str, Tensor]:
        logits, offsets = self(features, [one.boxes for one in samples], sizes)
        labels, targets = (
            torch.cat([one.labels for one in samples]),
            torch.cat([one.targets for one in samples]),
        )
        per_group = torch.tensor([len(one.labels) for one in samples]).view(-1, self.images_per_loss).sum(dim=1)
        divisor = per_group.repeat_interleave(per_group).to(logits)

        own_offsets = offsets[torch.arange(len(labels)), labels.clamp(max=self.class_count - 1)]
        beta = self.settings.smooth_l1_beta
        box_loss = F.smooth_l1_loss(own_offsets, targets.to(own_offsets), beta=beta, reduction="none").sum(dim=1)
        return {
            "roi_class": (F.cross_entropy(logits, labels, reduction="none") / divisor).sum(),
            "roi_box": (box_loss * (labels < self.class_count) / divisor).sum(),
        }

    def detect(self, features: dict[int, Tensor], proposals: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        """One image's boxes [D, 4], scores [D] and labels [D], best first."""
        logits, offsets = self(features, [proposals], [size])
        scores = logits.softmax(dim=1)[:, :-1]
        roi, labels = (scores > self.settings.score_floor).nonzero(as_tuple=True)
        boxes, scores = (
            decode(proposals[roi], offsets[roi, labels] * self.offset_scales, size),
            scores[roi, labels],
        )
        kept = best_after_nms(boxes, scores, labels, self.settings.nms_iou, self.settings.detections)
        return boxes[kept], scores[kept], labels[kept]
