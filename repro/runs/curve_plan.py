"""When a run validates while it trains, and on which images."""

import math
from typing import NamedTuple

import numpy as np

from repro.settings.recipe import Recipe

_SHARE_OF_THE_RUN = 0.08
# The most that a prediction costs, in training images. Ours trains an RPN at a few cells only, so
# with no backbone to compute, whole maps and NMS cost far more.
_COST_WITH_FROZEN_BACKBONE = 4
_COST = 1
_MOST_STEPS = 20
_MOST_IMAGES = 500
_FEWEST_IMAGES = 4


class CurvePlan(NamedTuple):
    steps: list[int]  # from 0. The last step is not among them: it is validated anyway
    images: list[int]


def plan_curve(recipe: Recipe, val_images: int) -> CurvePlan:
    """It follows from the settings alone, so all seeds and implementations have the same."""
    train = recipe.train
    cost = _COST_WITH_FROZEN_BACKBONE if recipe.has_frozen_backbone else _COST
    predictions = _SHARE_OF_THE_RUN * (train.steps * train.batch / cost + val_images)

    step_count = min(_MOST_STEPS, max(1, round(math.sqrt(predictions / 3))))
    image_count = max(_FEWEST_IMAGES, int(predictions / step_count))
    image_count = min(image_count, _MOST_IMAGES, val_images)
    steps = {train.steps * number // step_count for number in range(step_count)}
    images = np.linspace(0, val_images - 1, image_count).round().astype(int)
    return CurvePlan(sorted(steps), images.tolist())
