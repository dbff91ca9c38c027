"""How many boxes of an image count towards a score."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from repro.data.split import Split
lazy from repro.settings.recipe import Recipe

LVIS_DETECTIONS = 300
_DETECTIONS_PER_OBJECT = 1.5  # leaves room for false positives in the fullest image
_PROPOSALS_PER_DETECTION = 5


class Caps(NamedTuple):
    detections: int = 100  # of a class in an image; by LVIS's rules, of all its classes together
    proposals: int = 1000  # in an image
    lvis_rules: bool = False

    def label(self) -> str:
        """A sentence to print with scores. It is empty for COCO's caps, which readers expect."""
        if self == COCO_CAPS:
            return ""
        if self.lvis_rules:
            return (
                f"By LVIS's rules: {self.detections} detections an image count, "
                "and a class counts only in the images that were checked for it."
            )
        return (
            f"Caps raised to fit the data: {self.detections:,} detections count in place of "
            f"COCO's 100, and {self.proposals:,} proposals in place of 1,000."
        )


COCO_CAPS = Caps()


def caps_for(split: Split) -> Caps:
    """COCO's caps, unless an image holds more objects than they allow. None of COCO's does."""
    if split.is_lvis:
        return Caps(LVIS_DETECTIONS, lvis_rules=True)
    most_objects = int(np.bincount(split.images[~split.crowd], minlength=1).max())
    if most_objects <= COCO_CAPS.detections:
        return COCO_CAPS
    detections = 100 * math.ceil(_DETECTIONS_PER_OBJECT * most_objects / 100)
    return Caps(detections, _PROPOSALS_PER_DETECTION * detections)


def with_room_for(split: Split, recipe: Recipe, fixed: Collection[str] = ()) -> Recipe:
    """The recipe of a model that gives as many boxes as count on `split`. The settings in `fixed`
    are the user's choice, and stay."""
    caps = caps_for(split)
    if caps == COCO_CAPS:
        return recipe
    least = {
        ("rpn", "test_candidates"): caps.proposals,
        ("rpn", "test_proposals"): caps.proposals,
        ("roi", "detections"): caps.detections,
    }
    settings = recipe.model_dump()
    for (section, name), count in least.items():
        if f"{section}.{name}" not in fixed:
            settings[section][name] = max(settings[section][name], count)
    return Recipe.model_validate(settings)
