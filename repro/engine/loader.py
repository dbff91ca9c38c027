"""Views to batches."""

from dataclasses import KW_ONLY, dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from repro.backend.device import Device
from repro.backend.source import Source
from repro.data.geometry import place_boxes
from repro.data.images import place_image, read_image
from repro.data.plan import View
from repro.data.proposals import read_proposals
from repro.data.split import Array
from repro.engine.anchor_samples import ImageSamples, collate, loss_weights, padded, sample_image
from repro.engine.pass_size import PassSize
from repro.model.detector import Batch
from repro.model.roi_head import Objects
from repro.settings.recipe import Recipe

_COMPILED_OBJECT_SLOTS = 128  # or the next power of two; each new shape costs a compilation


@dataclass
class Batches(Dataset[list[Batch]]):
    """Indexed by a step's views. Gives one batch for each pass through the network."""

    recipe: Recipe
    source: Source
    device: Device
    _: KW_ONLY
    training: bool
    compiled: bool = False  # shapes must then be few

    def __post_init__(self) -> None:
        self.pass_size = PassSize(self.recipe, self.device, training=self.training)

    def __getitem__(self, views: list[View]) -> list[Batch]:
        trains_rpn = self.training and self.recipe.has_rpn
        samples = [self.sample_anchors(view) for view in views] if trains_rpn else []
        weights = loss_weights(samples, self.recipe.train.images_per_loss)

        batches = []
        for part in self._passes(views):
            batch = Batch(self._pixels(views[part]), torch.tensor([v.size for v in views[part]]))
            if self.source.proposals:
                batch = batch._replace(proposals=self._proposals(views[part]))
            if self.training and self.recipe.has_roi_head:
                batch = batch._replace(objects=self._objects(views[part]))
            if trains_rpn:
                anchor_samples = collate(self.recipe, samples[part], weights[part], self.compiled)
                batch = batch._replace(anchor_samples=anchor_samples)
            batches.append(batch)
        return batches

    def sample_anchors(self, view: View) -> ImageSamples:
        boxes, _ = self.source.split.objects(view.image)
        return sample_image(self.recipe, view, self._placed(boxes, view))

    def _passes(self, views: list[View]) -> list[slice]:
        """As many images at a time as share a canvas and fit."""
        passes = []
        start = 0
        for canvas, alike in groupby(view.canvas for view in views):
            count = self.pass_size.images(canvas)
            end = start + len(list(alike))
            passes += [slice(first, min(first + count, end)) for first in range(start, end, count)]
            start = end
        return passes

    def _pixels(self, views: list[View]) -> Tensor:
        """[N, H, W, 3]"""
        split = self.source.split
        canvases = np.zeros((len(views), *views[0].canvas, 3), dtype=np.uint8)
        for view, canvas in zip(views, canvases, strict=True):
            pixels = read_image(split.files[view.image], split.size_of(view.image))
            place_image(pixels, view.size, view.flip, canvas)
        return torch.from_numpy(canvases)

    def _objects(self, views: list[View]) -> Objects:
        annotated = [self.source.split.objects(view.image) for view in views]
        slots = max(1, *(len(labels) for _, labels in annotated))
        if self.compiled:
            slots = max(_COMPILED_OBJECT_SLOTS, 1 << (slots - 1).bit_length())

        all_boxes, all_labels, draw_orders = [], [], []
        for view, (boxes, labels) in zip(views, annotated, strict=True):
            all_boxes.append(padded(self._placed(boxes, view), slots))
            all_labels.append(padded(labels, slots))
            # Drawn without the padding, so that the other images of the pass change nothing.
            rng = np.random.default_rng([*view.sample_seed, 2])
            order = rng.permutation(len(labels) + self.recipe.rpn.train_proposals)
            padding = np.zeros(slots - len(labels), order.dtype)
            draw_orders.append(torch.from_numpy(np.insert(order, len(labels), padding)))
        return Objects(torch.stack(all_boxes), torch.stack(all_labels), torch.stack(draw_orders))

    def _proposals(self, views: list[View]) -> Tensor:
        """[N, R, 4]"""
        assert self.source.proposals is not None
        rpn = self.recipe.rpn
        count = rpn.train_proposals if self.training else rpn.test_proposals
        per_image = []
        for view in views:
            boxes = read_proposals(self.source.proposals, self.source.split, view.image, count)
            per_image.append(padded(self._placed(boxes, view), count))
        return torch.stack(per_image)

    def _placed(self, boxes: Array, view: View) -> Array:
        return place_boxes(boxes, self.source.split.size_of(view.image), view.size, view.flip)
