"""Views to batches. Anchors are matched and sampled here, ahead of the step: neither needs the network."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from repro.backend.interface import Setup, Source
from repro.data.geometry import place_boxes, round_up
from repro.data.images import place_image, read_image
from repro.data.plan import View
from repro.data.proposals import read_proposals
from repro.data.split import Array
from repro.model.anchors import AnchorGrid
from repro.model.detector import Batch
from repro.model.matching import Matches, match_anchors, sample_anchors
from repro.model.roi_head import Objects
from repro.model.rpn import AnchorSamples

# Each new shape costs a kernel its compilation, so lists are padded to multiples of these.
_CELL_SLOTS = 16
_COMPILED_OBJECT_SLOTS = 128


class _Drawn(NamedTuple):
    """The S anchors sampled in one image."""

    level: Array
    row: Array
    column: Array
    shape: Array
    positive: Array
    anchors: Array
    objects: Array


class Batches(Dataset[list[Batch]]):
    """Indexed by views, in whole groups when training. Gives one batch for each pass through the network."""

    def __init__(self, setup: Setup, source: Source, *, training: bool) -> None:
        self.recipe, self.split, self.proposals = setup.recipe, source.split, source.proposals
        self.training, self.compiled, self.pixels_per_pass = (
            training,
            setup.compiled,
            setup.pixels_per_pass,
        )

    def __getitem__(self, views: list[View]) -> list[Batch]:
        recipe, batches = self.recipe, []
        drawn = [self._draw(view) for view in views] if self.training and recipe.has_rpn else []
        # As in MMDetection, an image counts as having at least one sample of each kind.
        counts = [max(one.positive.sum(), 1) + max((~one.positive).sum(), 1) for one in drawn]
        group = recipe.train.images_per_loss
        weights = 1 / np.reshape(counts, (-1, group)).sum(axis=1, dtype=np.float32).repeat(group)
        for part in self._passes(views):
            batch = Batch(
                self._pixels(views[part]), torch.tensor([view.size for view in views[part]])
            )
            batches.append(
                batch._replace(
                    proposals=self._proposals(views[part]) if self.proposals else None,
                    objects=self._objects(views[part])
                    if self.training and recipe.has_roi_head
                    else None,
                    anchor_samples=self._anchor_samples(drawn[part], weights[part])
                    if drawn
                    else None,
                )
            )
        return batches

    def match(self, view: View) -> tuple[AnchorGrid, Array, Matches]:
        """Anchors over the padding are left out, so that the canvas does not change what is sampled."""
        grid = AnchorGrid(
            self.recipe, (round_up(view.size[0]), round_up(view.size[1])), view.canvas
        )
        boxes = self._placed(self.split.objects(view.image)[0], view)
        return grid, boxes, match_anchors(grid, boxes, self.recipe.rpn)

    def sample(self, view: View, matches: Matches) -> tuple[Array, Array]:
        return sample_anchors(
            matches, self.recipe.rpn, np.random.default_rng([*view.sample_seed, 1])
        )

    def _passes(self, views: list[View]) -> list[slice]:
        """As many images at a time as share a canvas and fit. A step is the same function however it is cut."""
        passes, start = [], 0
        for (height, width), run in groupby(view.canvas for view in views):
            # The RoI head learns its divisor only during the pass, so it needs whole groups.
            count = (
                self.recipe.train.images_per_loss
                if self.training and self.recipe.has_roi_head
                else 1
            )
            while 2 * count * height * width <= self.pixels_per_pass:
                count *= 2
            end = start + len(list(run))
            passes += [slice(first, min(first + count, end)) for first in range(start, end, count)]
            start = end
        return passes

    def _pixels(self, views: list[View]) -> Tensor:
        images = np.zeros((len(views), *views[0].canvas, 3), dtype=np.uint8)
        for view, canvas in zip(views, images, strict=True):
            pixels = read_image(self.split.files[view.image], self.split.size_of(view.image))
            place_image(pixels, view.size, view.flip, canvas)
        return torch.from_numpy(images)

    def _draw(self, view: View) -> _Drawn:
        grid, boxes, matches = self.match(view)
        index, objects = self.sample(view, matches)
        places, boxes = (
            grid.places(index),
            np.vstack([boxes, np.zeros(4, boxes.dtype)]),
        )  # a negative's object is -1
        return _Drawn(*places, objects >= 0, grid.boxes(places), boxes[objects])

    def _anchor_samples(self, drawn: list[_Drawn], weights: Array) -> AnchorSamples:
        level, row, column, shape, *rest = (
            np.concatenate(field) for field in zip(*drawn, strict=True)
        )
        image = np.repeat(np.arange(len(drawn)), [len(one.level) for one in drawn])
        own_cells, most = (
            np.column_stack([image, row, column]),
            len(drawn) * self.recipe.rpn.samples,
        )
        cells: dict[int, Tensor] = {}
        position = np.zeros_like(shape)
        for k, number in enumerate(self.recipe.rpn.levels):
            distinct, among_them = np.unique(own_cells[level == k], axis=0, return_inverse=True)
            position[level == k] = sum(map(len, cells.values())) + among_them
            cells[number] = padded(
                distinct, most if self.compiled else len(distinct) + -len(distinct) % _CELL_SLOTS
            )
        places = position * self.recipe.anchors_per_cell + shape
        return AnchorSamples(
            cells, *(padded(field, most) for field in (places, *rest, weights[image]))
        )

    def _objects(self, views: list[View]) -> Objects:
        boxes, labels = zip(*(self.split.objects(view.image) for view in views), strict=True)
        slots, proposals = max(1, *map(len, labels)), self.recipe.rpn.train_proposals
        if self.compiled:
            slots = max(_COMPILED_OBJECT_SLOTS, 1 << (slots - 1).bit_length())
        draw_orders = [
            np.insert(
                np.random.default_rng([*view.sample_seed, 2]).permutation(count + proposals),
                count,
                [0] * (slots - count),
            )
            for view, count in zip(views, map(len, labels), strict=True)
        ]
        placed = [self._placed(own, view) for own, view in zip(boxes, views, strict=True)]
        return Objects(
            _stack_padded(placed, slots),
            _stack_padded(labels, slots),
            torch.from_numpy(np.stack(draw_orders)),
        )

    def _proposals(self, views: list[View]) -> Tensor:
        assert self.proposals is not None
        count = self.recipe.rpn.train_proposals if self.training else self.recipe.rpn.test_proposals
        stored = [
            self._placed(read_proposals(self.proposals, self.split, view.image, count), view)
            for view in views
        ]
        return _stack_padded(stored, count)

    def _placed(self, boxes: Array, view: View) -> Array:
        return place_boxes(boxes, self.split.size_of(view.image), view.size, view.flip)


def padded(values: Array, length: int) -> Tensor:
    """[length, ...] with zeros after the values."""
    return torch.from_numpy(
        np.concatenate([values, np.zeros((length - len(values), *values.shape[1:]), values.dtype)])
    )


def _stack_padded(per_image: Sequence[Array], length: int) -> Tensor:
    return torch.stack([padded(values, length) for values in per_image])
