"""Box arithmetic that the RPN and the RoI head share."""

import math

import torch
from torch import Tensor
from torchvision.ops import nms

from repro.kernels.convolution import eager_on_cpu

_MAX_LOG_GROWTH = math.log(1000 / 16)
_GROUP_SPACING = 1 << 14  # pixels; more than any canvas


def widened(values: Tensor) -> Tensor:
    """At least 32 bits: half precision is too coarse for pixel coordinates and for losses."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def encode(references: Tensor, boxes: Tensor) -> Tensor:
    """[..., 4] The offsets (dx / w, dy / h, log w, log h) that take `references` to `boxes`."""
    from_centre, from_size = _centre_and_size(references)
    to_centre, to_size = _centre_and_size(boxes)
    return torch.cat([(to_centre - from_centre) / from_size, (to_size / from_size).log()], dim=-1)


def decode(references: Tensor, offsets: Tensor, image_size: Tensor) -> Tensor:
    """[..., 4] The inverse of `encode`, clipped to images of height and width `image_size`."""
    centre, size = _centre_and_size(references)
    centre = centre + offsets[..., :2] * size
    half = size * offsets[..., 2:].clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp() / 2
    corners = torch.cat([centre - half, centre + half], dim=-1)
    return corners.clamp(min=0).minimum(image_size.flip(-1).tile(2))


def present(boxes: Tensor) -> Tensor:
    """[...] False for the empty boxes that pad a list to a fixed length."""
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def best_after_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, count: int) -> Tensor:
    """Indices of the `count` best boxes that survive NMS within their group, best first."""
    order = scores.argsort(descending=True, stable=True)
    # A box's fate depends only on better boxes, so the best few often settle the answer.
    considered = 2 * count
    while True:
        best = order[:considered]
        survivors = best[_survivors(boxes[best], scores[best], groups[best], iou)]
        if considered >= len(order) or len(survivors) >= count:
            return survivors[:count]
        considered *= 3


def _survivors(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float) -> Tensor:
    """Their indices, rising."""
    if eager_on_cpu(boxes):  # NMS is quadratic, so small groups are quicker
        kept = [groups[:0]]
        for group in groups.unique():
            members = (groups == group).nonzero()[:, 0]
            kept.append(members[nms(boxes[members], scores[members], iou)])
        return torch.cat(kept).sort().values
    # Each call makes the host wait for a GPU, so the groups are moved apart and go in one.
    apart = boxes.double() + _GROUP_SPACING * groups[:, None]
    return nms(apart, scores.double(), iou).sort().values


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
