"""Views to batches. Anchors are matched and sampled here, ahead of the step: neither needs the network."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from repro.data.geometry import place_boxes, round_up
from repro.data.images import place_image, read_image
from repro.data.plan import View
from repro.data.proposals import read_proposals
from repro.data.split import Array, Split
from repro.engine.side import Setup
from repro.model.anchors import AnchorGrid
from repro.model.detector import Batch
from repro.model.matching import Matches, match_anchors, sample_anchors
from repro.model.roi_head import Objects
from repro.model.rpn import AnchorSamples
from repro.recipe import Recipe

_SLOTS = 32  # samples per level are rounded up to this, since each new shape costs a kernel its compilation


class Batches(Dataset[Batch]):
    """Indexed by a list of views that share a canvas."""

    def __init__(self, recipe: Recipe, split: Split, proposals: Path | None, *, training: bool) -> None:
        self.recipe, self.split, self.proposals, self.training = recipe, split, proposals, training

    def __getitem__(self, views: list[View]) -> Batch:
        images = np.zeros((len(views), *views[0].canvas, 3), dtype=np.uint8)
        for view, canvas in zip(views, images, strict=True):
            place_image(read_image(self.split.files[view.image]), view.size, view.flip, canvas)
        return Batch(
            images=torch.from_numpy(images),
            sizes=[view.size for view in views],
            proposals=[self._proposals(view, self.proposals) for view in views] if self.proposals else [],
            objects=[self._objects(view) for view in views] if self.training and self.recipe.has_roi_head else [],
            anchor_samples=self._anchor_samples(views) if self.training and self.recipe.has_rpn else None,
        )

    def match(self, view: View) -> tuple[AnchorGrid, Array, Matches]:
        """Anchors over the padding are left out, so that the canvas does not change what is sampled."""
        grid = AnchorGrid(self.recipe, (round_up(view.size[0]), round_up(view.size[1])))
        boxes = self._placed(self.split.objects(view.image)[0], view)
        return grid, boxes, match_anchors(grid, boxes, self.recipe.rpn)

    def sample(self, view: View, matches: Matches) -> tuple[Array, Array]:
        return sample_anchors(matches, self.recipe.rpn, np.random.default_rng([*view.entropy, 1]))

    def _anchor_samples(self, views: list[View]) -> AnchorSamples:
        per_image, counts = [], []
        for image, view in enumerate(views):
            grid, boxes, matches = self.match(view)
            index, objects = self.sample(view, matches)
            places, positive = grid.places(index), objects >= 0
            anchors = grid.boxes(places)
            wanted = anchors.copy()
            wanted[positive] = boxes[objects[positive]]
            cells = np.stack([np.full_like(index, image), places.row, places.column], axis=1)
            per_image.append((places.level, cells, places.shape, positive, anchors, wanted))
            # As in MMDetection, an image counts as having at least one sample of each kind.
            counts.append(max(positive.sum(), 1) + max((~positive).sum(), 1))

        level, cells, *rest = (np.concatenate(column) for column in zip(*per_image, strict=True))
        group = self.recipe.train.images_per_loss
        weights = 1 / np.reshape(counts, (-1, group)).sum(axis=1, dtype=np.float32)[cells[:, 0] // group]
        # A level's spare slots hold -1: the last sample's boxes, and the cell and weight of zero appended here.
        per_level = [np.flatnonzero(level == k) for k in range(len(self.recipe.rpn.levels))]
        slots = [np.pad(own, (0, -len(own) % _SLOTS), constant_values=-1) for own in per_level]
        order, cells, weights = np.concatenate(slots), np.pad(cells, ((0, 1), (0, 0))), np.append(weights, 0)
        return AnchorSamples(
            {number: torch.from_numpy(cells[own]) for number, own in zip(self.recipe.rpn.levels, slots, strict=True)},
            *(torch.from_numpy(column[order]) for column in (*rest, weights.astype(np.float32))),
        )

    def _objects(self, view: View) -> Objects:
        boxes, labels = self.split.objects(view.image)
        lottery = np.random.default_rng([*view.entropy, 2]).permutation(len(boxes) + self.recipe.rpn.train_proposals)
        return Objects(*map(torch.from_numpy, (self._placed(boxes, view), labels, lottery)))

    def _proposals(self, view: View, file: Path) -> torch.Tensor:
        count = self.recipe.rpn.train_proposals if self.training else self.recipe.rpn.test_proposals
        return torch.from_numpy(self._placed(read_proposals(file, self.split, view.image, count), view))

    def _placed(self, boxes: Array, view: View) -> Array:
        return place_boxes(boxes, tuple(self.split.sizes[view.image]), view.size, view.flip)


def load(batches: Batches, order: Iterable[list[View]], setup: Setup) -> Iterable[Batch]:
    """The batches of `order`, made ahead by workers and moved to the device."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=order,
        collate_fn=_unchanged,
        num_workers=setup.loader_workers,
        pin_memory=setup.on_cuda,
    )
    return (on_device(batch, setup.device) for batch in loader)


def on_device(value: Any, device: str) -> Any:
    """`value` with every tensor inside it on `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {key: on_device(item, device) for key, item in value.items()}
    if isinstance(value, Batch | Objects | AnchorSamples):
        return type(value)(*(on_device(item, device) for item in value))
    return [on_device(item, device) for item in value] if isinstance(value, list) else value


def _unchanged(batch: Any) -> Any:
    return batch
