"""How far two traces of a training step are apart, stage by stage."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = 1e-4
STAGES = (  # in the order of the computation
    "image",
    *(f"C{level}" for level in range(2, 6)),
    *(f"P{level}" for level in range(2, 7)),
    "anchors",
    "labels",
    "targets",
    "RPN losses",
    "proposals",
    "training proposals",
    "RoI labels",
    "RoI targets",
    "RoI levels",
    "pooled features",
    "RoI losses",
    "detections",
    "gradients",
    "weights",
)
EXACT = {"labels", "RoI labels", "RoI levels"}
BOX_SETS = {"proposals", "training proposals", "detections"}


class Difference(NamedTuple):
    stage: str
    size: float  # the share of values that differ, for an exact stage; otherwise relative
    part: str  # the image or tensor that differs most

    @property
    def passed(self) -> bool:
        return self.size <= (0 if self.stage in EXACT else TOLERANCE)


def compare(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> list[Difference]:
    """The largest difference in each stage that either trace has. Keys are "stage/part"."""
    by_stage = defaultdict(list)
    for key in sorted(ours.keys() | theirs.keys()):
        stage, part = key.split("/", 1)
        in_both = key in ours and key in theirs
        size = _difference(stage, ours[key], theirs[key]) if in_both else math.inf
        by_stage[stage].append(Difference(stage, math.inf if math.isnan(size) else size, part))
    recorded = [by_stage[stage] for stage in STAGES if stage in by_stage]
    return [max(parts, key=lambda difference: difference.size) for parts in recorded]


def _difference(stage: str, ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if torch.equal(ours, theirs):
        return 0.0
    ours, theirs = ours.double(), theirs.double()
    if stage in EXACT:
        return (ours != theirs).double().mean().item()
    if stage in BOX_SETS:  # in any order: each box is set against its nearest in the other trace
        scale = theirs.abs().amax(dim=0).clamp(min=1e-12)
        distance = torch.cdist(ours / scale, theirs / scale, p=math.inf)
        return torch.maximum(distance.amin(dim=0).max(), distance.amin(dim=1).max()).item()
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()
