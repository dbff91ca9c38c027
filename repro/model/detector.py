"""The whole network: an RPN, a Fast R-CNN, or both on one trunk."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from repro.model.backbone import ResNet
from repro.model.boxes import present
from repro.model.fpn import FPN
from repro.model.patches import cut_patches
from repro.model.roi_head import Objects, RoiHead
from repro.model.rpn import RPN, AnchorSamples
from repro.settings.recipe import PIXEL_STATISTICS, Recipe


class Batch(NamedTuple):
    images: Tensor  # [N, H, W, 3] 8-bit RGB, each image at the top left of its canvas
    sizes: Tensor  # [N, 2] height and width before padding
    proposals: Tensor | None = None  # [N, R, 4] for Fast R-CNN, padded with empty boxes
    objects: Objects | None = None  # when training an RoI head
    anchor_samples: AnchorSamples | None = None  # when training an RPN


class Detector(nn.Module):
    pixel_mean: Tensor
    pixel_deviation: Tensor

    def __init__(self, recipe: Recipe, class_count: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.backbone = ResNet(recipe.backbone, recipe.backbone_top)
        if recipe.backbone.frozen:
            self.backbone.requires_grad_(False)
        self.pyramid = _pyramid(recipe) if recipe.pyramid.enabled else None
        if recipe.train.frozen_trunk:
            self.requires_grad_(False)
        self.rpn = RPN(recipe) if recipe.has_rpn else None
        self.roi_head = RoiHead(recipe, class_count) if recipe.has_roi_head else None
        mean, deviation = PIXEL_STATISTICS[recipe.backbone.style]
        self.register_buffer("pixel_mean", torch.tensor(mean), persistent=False)
        self.register_buffer("pixel_deviation", torch.tensor(deviation), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The training losses, summed over the batch's groups of images."""
        samples = batch.anchor_samples
        if self.roi_head is None:  # nothing reads the whole pyramid, so it is never built
            assert self.rpn is not None
            assert samples is not None
            features = self.backbone(self.normalise(batch))
            patches = self.pyramid.patches if self.pyramid else cut_patches
            return self.rpn.losses(patches(features, samples.cells), samples)

        features = self.features(batch)
        losses = {}
        proposals = batch.proposals
        if self.rpn is not None and samples is not None:
            losses = self.rpn.losses(cut_patches(features, samples.cells), samples)
            proposals = self.rpn.propose(features, batch.sizes, for_training=True).boxes.float()
        assert proposals is not None
        assert batch.objects is not None
        rois = self.roi_head.sample(proposals, batch.objects)
        return losses | self.roi_head.losses(features, rois, batch.sizes)

    def predict(self, batch: Batch, for_training: bool = False) -> list[tuple[Tensor, ...]]:
        """Each image's boxes [D, 4], scores [D] and labels [D]. An RPN alone gives its proposals
        and their levels, and with `for_training` the larger number that a Fast R-CNN trains on."""
        features = self.features(batch)
        proposals = batch.proposals
        if self.rpn is not None:
            proposals, scores, levels = self.rpn.propose(features, batch.sizes, for_training)
        assert proposals is not None
        if self.roi_head is not None:
            return self.roi_head.detect(features, proposals, batch.sizes)
        return [
            (proposals[image, real], scores[image, real], levels[image, real])
            for image, real in enumerate(present(proposals))
        ]

    def features(self, batch: Batch) -> dict[int, Tensor]:
        """The whole maps that the heads read, by level."""
        features = self.backbone(self.normalise(batch))
        return self.pyramid(features) if self.pyramid else features

    def normalise(self, batch: Batch) -> Tensor:
        """[N, 3, H, W] channels-last, zero over the padding."""
        pixels = batch.images.flip(-1) if self.recipe.backbone.style == "msra" else batch.images
        _, height, width, _ = pixels.shape
        # Whole rows [N, H, W * 3] at a time: a CPU cannot vectorise over three channels.
        rows = pixels.flatten(2).to(self.pixel_mean.dtype)
        rows.sub_(self.pixel_mean.tile(width)).div_(self.pixel_deviation.tile(width))
        within_height = torch.arange(height, device=rows.device) < batch.sizes[:, :1]
        within_width = torch.arange(3 * width, device=rows.device) < 3 * batch.sizes[:, 1:]
        rows.mul_(within_height.to(rows)[:, :, None]).mul_(within_width.to(rows)[:, None])
        return rows.view(pixels.shape).permute(0, 3, 1, 2)


def _pyramid(recipe: Recipe) -> FPN:
    channels_in = {
        level: recipe.backbone.channels(level) for level in range(2, recipe.backbone_top + 1)
    }
    settings = recipe.pyramid
    return FPN(
        channels_in,
        settings.channels,
        recipe.levels,
        lateral=settings.lateral,
        top_down=settings.top_down,
    )
