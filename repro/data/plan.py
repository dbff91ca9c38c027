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
_WIDE, _TALL = range(2)  # the queues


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
        train, settings = self.recipe.train, self.recipe.input
        images = self._images_of(step)
        sizes = [resized(tuple(self.sizes[image].tolist()), settings) for image in images]
        rng = np.random.default_rng([self.seed, _FLIPS, step])
        flips = (rng.random(train.batch) < settings.flip_probability).tolist()

        groups = []
        for first in range(0, train.batch, train.images_per_loss):
            slots = range(first, first + train.images_per_loss)
            # With fixed canvases the whole step shares one. Otherwise each group has its own.
            sharing = sizes if settings.canvas_aspects else [sizes[slot] for slot in slots]
            shape = canvas(sharing, settings)
            group = []
            for slot in slots:
                sample_seed = self.seed, _SAMPLES, step, slot
                group.append(View(images[slot], sizes[slot], shape, flips[slot], sample_seed))
            groups.append(group)
        return groups

    def _images_of(self, step: int) -> list[int]:
        """All from one queue."""
        tall_images, all_images = len(self.queues[_TALL]), len(self.sizes)
        earlier_tall_steps = step * tall_images // all_images
        if (step + 1) * tall_images // all_images > earlier_tall_steps:
            queue, turn = _TALL, earlier_tall_steps
        else:
            queue, turn = _WIDE, step - earlier_tall_steps
        batch = self.recipe.train.batch
        return [self._image_at(queue, turn * batch + slot) for slot in range(batch)]

    def _image_at(self, queue: int, position: int) -> int:
        epoch, offset = divmod(position, len(self.queues[queue]))
        if queue not in self._shuffles or self._shuffles[queue][0] != epoch:
            rng = np.random.default_rng([self.seed, _ORDER, queue, epoch])
            self._shuffles[queue] = epoch, rng.permutation(self.queues[queue])
        return int(self._shuffles[queue][1][offset])
