"""How many images go through the network at once. How a step is cut changes no loss."""

import sys

from repro.backend.device import PIXELS_PER_GPU_BYTE, Device
from repro.data.geometry import Size
from repro.settings.recipe import Recipe

# Pooled features are held several times over: by level, summed, reordered, and as their gradient.
# A CUDA graph's memory then comes on top of what eager prediction takes.
_BYTES_PER_POOLED_VALUE = 4 * 5 * 2


class PassSize:
    def __init__(self, recipe: Recipe, device: Device, *, training: bool) -> None:
        self._pixels = device.pixels_per_pass  # now, as a loader process must not ask the GPU
        self._roi_pixels = _roi_head_in_pixels(recipe, training) if device.is_cuda else 0
        # The RoI head learns its divisor only during the pass, so it needs whole groups. A user's
        # batch norm must see the same images on every machine: one group, as on one GPU.
        needs_groups = training and (recipe.has_roi_head or recipe.references)
        self._fewest = recipe.train.images_per_loss if needs_groups else 1
        self._most = self._fewest if training and recipe.references else sys.maxsize

    def images(self, canvas: Size) -> int:
        """Doubled from the fewest, so that a compiled step meets few shapes."""
        pixels_per_image = canvas[0] * canvas[1] + self._roi_pixels
        count = self._fewest
        while 2 * count <= self._most and 2 * count * pixels_per_image <= self._pixels:
            count *= 2
        return count

    def shrink(self, too_many: int) -> bool:
        """After a pass of so many images ran out of memory. False if passes cannot be smaller."""
        self._most = too_many - 1
        return too_many > self._fewest


def _roi_head_in_pixels(recipe: Recipe, training: bool) -> float:
    """Its memory for one image, which does not go with the image's size."""
    if not recipe.has_roi_head:
        return 0
    rois = recipe.roi.samples if training else recipe.rpn.test_proposals
    pooled_values = rois * recipe.head_channels * recipe.roi.pooled_side**2
    return pooled_values * _BYTES_PER_POOLED_VALUE * PIXELS_PER_GPU_BYTE
