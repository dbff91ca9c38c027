"""Box arithmetic that the RPN and the RoI head share."""

import math

import torch
from torch import Tensor
from torchvision.ops import nms

_MAX_LOG_GROWTH = math.log(1000 / 16)


def widened(values: Tensor) -> Tensor:
    """At least 32 bits: half precision is too coarse for pixel coordinates and for losses."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def encode(references: Tensor, boxes: Tensor) -> Tensor:
    """[..., 4] The offsets (dx / w, dy / h, log w, log h) that take `references` to `boxes`."""
    (from_centre, from_side), (to_centre, to_side) = (
        _centre_and_side(references),
        _centre_and_side(boxes),
    )
    return torch.cat([(to_centre - from_centre) / from_side, (to_side / from_side).log()], dim=-1)


def decode(references: Tensor, offsets: Tensor, size: Tensor) -> Tensor:
    """[..., 4] The inverse of `encode`, clipped to images whose height and width are `size` [..., 2]."""
    centre, side = _centre_and_side(references)
    centre = centre + offsets[..., :2] * side
    half = side * offsets[..., 2:].clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp() / 2
    return (
        torch.cat([centre - half, centre + half], dim=-1)
        .clamp(min=0)
        .minimum(size.flip(-1).tile(2))
    )


def present(boxes: Tensor) -> Tensor:
    """[...] Lists of boxes are padded to a fixed length with empty ones. This is False for those."""
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def best_after_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, count: int) -> Tensor:
    """Indices of the `count` best boxes that survive NMS within their group, best first."""
    order = scores.argsort(descending=True, stable=True)
    # A box's fate depends only on better boxes, so the best few often settle the answer.
    considered = 2 * count
    while True:
        best = order[:considered]
        survives = torch.zeros_like(best, dtype=torch.bool)
        for group in groups[best].unique():
            members = (groups[best] == group).nonzero()[:, 0]
            survives[members[nms(boxes[best[members]], scores[best[members]], iou)]] = True
        if considered >= len(order) or survives.sum() >= count:
            return best[survives][:count]
        considered *= 3


def _centre_and_side(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
