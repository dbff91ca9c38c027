"""The whole network: an RPN, a Fast R-CNN, or both on one trunk."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from repro.data.geometry import Size
from repro.model.backbone import ResNet
from repro.model.fpn import FPN
from repro.model.patches import cut_patches
from repro.model.roi_head import Objects, RoiHead
from repro.model.rpn import RPN, AnchorSamples
from repro.recipe import PIXEL_STATISTICS, Recipe


class Batch(NamedTuple):
    images: Tensor  # [N, H, W, 3] 8-bit RGB, each image at the top left of its canvas
    sizes: list[Size]  # before padding
    proposals: list[Tensor]  # [R, 4] per image, for Fast R-CNN; otherwise empty
    objects: list[Objects]  # per image, when training an RoI head; otherwise empty
    anchor_samples: AnchorSamples | None  # when training an RPN


class Detector(nn.Module):
    pixel_mean: Tensor
    pixel_deviation: Tensor

    def __init__(self, recipe: Recipe, class_count: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.backbone = ResNet(recipe.backbone, recipe.backbone_top)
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
        features, samples = self.backbone(self.normalise(batch)), batch.anchor_samples
        if self.roi_head is None:  # nothing reads the whole pyramid, so it is never built
            assert self.rpn is not None
            assert samples is not None
            patches = self.pyramid.patches if self.pyramid else cut_patches
            return self.rpn.losses(patches(features, samples.cells), samples)

        features, losses, proposals = (
            self.pyramid(features) if self.pyramid else features,
            {},
            batch.proposals,
        )
        if self.rpn is not None and samples is not None:
            losses = self.rpn.losses(cut_patches(features, samples.cells), samples)
            proposals = [boxes.float() for boxes, _ in self.rpn(features, batch.sizes, for_training=True)]
        rois = [self.roi_head.sample(*image) for image in zip(proposals, batch.objects, strict=True)]
        return losses | self.roi_head.losses(features, rois, batch.sizes)

    def predict(self, batch: Batch, for_training: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes [D, 4], scores [D] and labels [D] of a batch of one image. An RPN alone gives its proposals,
        and with `for_training` the larger number that a Fast R-CNN trains on."""
        features = self.backbone(self.normalise(batch))
        features = self.pyramid(features) if self.pyramid else features
        if self.rpn is None:
            [proposals] = batch.proposals
        else:
            [(proposals, scores)] = self.rpn(features, batch.sizes, for_training)
        if self.roi_head is None:
            return proposals, scores, torch.zeros_like(scores, dtype=torch.long)
        return self.roi_head.detect(features, proposals, batch.sizes[0])

    def normalise(self, batch: Batch) -> Tensor:
        """[N, 3, H, W] channels-last, zero over the padding."""
        pixels = batch.images.flip(-1) if self.recipe.backbone.style == "msra" else batch.images
        pixels = pixels.to(self.pixel_mean.dtype).sub_(self.pixel_mean).div_(self.pixel_deviation)
        for image, (height, width) in zip(pixels, batch.sizes, strict=True):
            image[height:] = image[:, width:] = 0
        return pixels.permute(0, 3, 1, 2)


def _pyramid(recipe: Recipe) -> FPN:
    channels_in = {level: recipe.backbone.channels(level) for level in range(2, recipe.backbone_top + 1)}
    settings = recipe.pyramid
    return FPN(channels_in, settings.channels, recipe.levels, lateral=settings.lateral, top_down=settings.top_down)
