"""The whole network: an RPN, a Fast R-CNN, or both on one trunk."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from repro.model.backbone import ResNet
from repro.model.boxes import present
from repro.model.fpn import FPN
from repro.model.patches import cut_patches
from repro.model.roi_head import Objects, RoiHead
from repro.model.rpn import RPN, AnchorSamples
from repro.settings.recipe import PIXEL_STATISTICS, Recipe
from repro.user_code.parts import backbone_channels, own_backbone, own_pyramid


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
        if recipe.backbone.is_users:
            self.backbone = own_backbone(recipe)
        else:
            self.backbone = ResNet(recipe.backbone, recipe.backbone_top)
        self.backbone_channels = backbone_channels(recipe, self.backbone)
        self.pyramid = _pyramid(recipe, self.backbone_channels)
        self.pyramid_is_sparse = not recipe.has_users_pyramid  # a trainer checks this
        for part in self._frozen_parts():
            part.requires_grad_(False)

        channels = recipe.channels_of_heads(self.backbone_channels)
        self.rpn = RPN(recipe, channels) if recipe.has_rpn else None
        self.roi_head = RoiHead(recipe, class_count, channels) if recipe.has_roi_head else None
        mean, deviation = PIXEL_STATISTICS[recipe.backbone.style]
        self.register_buffer("pixel_mean", torch.tensor(mean), persistent=False)
        self.register_buffer("pixel_deviation", torch.tensor(deviation), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The training losses, summed over the batch's groups of images."""
        samples = batch.anchor_samples
        if self.roi_head is None:
            assert samples is not None
            return self._losses_of_lone_rpn(batch, samples)

        features = self.features(batch)
        losses = {}
        proposals = batch.proposals
        if self.rpn is not None and samples is not None:
            losses = self._rpn_losses(features, samples)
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
        features = self.backbone_features(batch)
        return features if self.pyramid is None else self.pyramid(features)

    def backbone_features(self, batch: Batch) -> dict[int, Tensor]:
        features = self.backbone(self.normalise(batch))
        return {level: features[level] for level in self.backbone_channels}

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

    def train(self, mode: bool = True) -> Self:
        """A frozen part stays as it is in prediction, with fixed statistics and no dropout."""
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        return self

    def _losses_of_lone_rpn(self, batch: Batch, samples: AnchorSamples) -> dict[str, Tensor]:
        """Nothing else reads the pyramid, so it need not be built whole."""
        assert self.rpn is not None
        if self.pyramid is None or not self.pyramid_is_sparse or self.recipe.has_users_head:
            return self._rpn_losses(self.features(batch), samples)
        patches = self.pyramid.patches(self.backbone_features(batch), samples.cells)
        return self.rpn.losses(patches, samples)

    def _rpn_losses(self, features: dict[int, Tensor], samples: AnchorSamples) -> dict[str, Tensor]:
        assert self.rpn is not None
        if self.recipe.has_users_head:
            return self.rpn.dense_losses(features, samples)
        return self.rpn.losses(cut_patches(features, samples.cells), samples)

    def _frozen_parts(self) -> list[nn.Module]:
        parts = [self.backbone] if self.recipe.has_frozen_backbone else []
        if self.pyramid is not None and self.recipe.train.frozen_trunk:
            parts.append(self.pyramid)
        return parts


def _pyramid(recipe: Recipe, channels_in: dict[int, int]) -> Any:
    settings = recipe.pyramid
    if not settings.enabled:
        return None
    if settings.module:
        return own_pyramid(recipe, channels_in)
    return FPN(
        channels_in,
        settings.channels,
        recipe.levels,
        lateral=settings.lateral,
        top_down=settings.top_down,
    )
