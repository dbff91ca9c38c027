"""Which images each training step sees.

That depends on the seed and the step alone, so it is the same for every implementation and number
of workers, and a resumed run starts at once.
"""

from typing import NamedTuple

import numpy as np

from repro.data.geometry import Size, canvas, resized
from repro.data.split import Array, Split
from repro.settings.recipe import Input, Recipe

_ORDER, _FLIPS, _SAMPLES = range(3)  # independent random streams


class View(NamedTuple):
    """One image as the network is shown it."""

    image: int
    size: Size  # after resizing
    canvas: Size
    flip: bool = False
    sample_seed: tuple[int, ...] = ()  # seeds its anchor and RoI samples


def prediction_view(split: Split, image: int, settings: Input) -> View:
    size = resized(split.size_of(image), settings)
    return View(image, size, canvas([size], settings))


class Plan:
    """Wide and tall images form two endless shuffled queues, drawn on by their lengths."""

    def __init__(self, split: Split, recipe: Recipe, seed: int) -> None:
        self.sizes, self.recipe, self.seed = split.sizes, recipe, seed
        tall = split.sizes[:, 0] > split.sizes[:, 1]
        self.queues = np.flatnonzero(~tall), np.flatnonzero(tall)
        self._shuffles: dict[int, tuple[int, Array]] = {}

    def groups(self, step: int) -> list[list[View]]:
        """The step's images, in the groups within which losses are normalised."""
        batch, group, settings = (
            self.recipe.train.batch,
            self.recipe.train.images_per_loss,
            self.recipe.input,
        )
        tall_before, tall_after = (
            steps * len(self.queues[1]) // len(self.sizes) for steps in (step, step + 1)
        )
        queue, turn = (1, tall_before) if tall_after > tall_before else (0, step - tall_before)
        images = [self._image_at(queue, turn * batch + slot) for slot in range(batch)]
        sizes = [resized(tuple(self.sizes[image].tolist()), settings) for image in images]
        flips = (
            np.random.default_rng([self.seed, _FLIPS, step]).random(batch)
            < settings.flip_probability
        )

        groups = []
        for first in range(0, batch, group):
            shape = canvas(
                sizes if settings.canvas_aspects else sizes[first : first + group], settings
            )
            slots = range(first, first + group)
            groups.append(
                [
                    View(images[i], sizes[i], shape, bool(flips[i]), (self.seed, _SAMPLES, step, i))
                    for i in slots
                ]
            )
        return groups

    def _image_at(self, queue: int, position: int) -> int:
        epoch, offset = divmod(position, len(self.queues[queue]))
        if queue not in self._shuffles or self._shuffles[queue][0] != epoch:
            rng = np.random.default_rng([self.seed, _ORDER, queue, epoch])
            self._shuffles[queue] = epoch, rng.permutation(self.queues[queue])
        return int(self._shuffles[queue][1][offset])
