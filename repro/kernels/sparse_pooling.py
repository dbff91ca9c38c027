"""RoIPool and RoIAlign for a CPU, where torchvision's kernels use one thread and read channels far apart.

A bin is the maximum or a weighted sum of a rectangle of cells, and in a channels-last map each cell is a row of a
table. That is a sparse matrix product. Both take a map [N, C, H, W], each box's image [R] and the boxes [R, 4]
in cells of the map, and return [R, side, side, C]. Along the way, an axis of 2 is (x, y).
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Bags(NamedTuple):
    """B bins that hold E cells in all."""

    starts: Tensor  # [B] each bin's first entry
    cells: Tensor  # [E] rows of the table
    bins: Tensor  # [E]
    across: Tensor  # [E] the cell's place within its bin
    down: Tensor


def roi_pool(feature: Tensor, images: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Caffe's operator: corners round to whole cells, and so do bins, outwards."""
    corners = (boxes.double() + 0.5).floor().long()[..., None]
    start, limit = corners[:, :2], _extent(feature)
    edges = torch.arange(side + 1) * ((corners[:, 2:] - start + 1).clamp(min=1).to(boxes) / side)
    first, end = (
        (start + cells.long()).minimum(limit)
        for cells in (edges[..., :-1].floor(), edges[..., 1:].ceil())
    )
    bags = _bags(feature, images, first, end)
    return _reduce(feature, bags, feature.new_ones(len(bags.cells)), "amax").unflatten(
        0, (len(boxes), side, side)
    )


def roi_align(feature: Tensor, images: Tensor, boxes: Tensor, side: int) -> Tensor:
    """The mean of about one bilinear sample per cell, for boxes within the map. Weights factor into x and y."""
    start, length = (
        boxes[:, :2, None, None] - 0.5,
        (boxes[:, 2:] - boxes[:, :2])[..., None, None] / side,
    )
    count, last = length.ceil().clamp(min=1), _extent(feature)[..., None] - 1
    sample = torch.arange(int(count.max()) if len(boxes) else 1)
    # [R, 2, side, samples] Past its count, a bin repeats its last sample with no weight.
    at = (
        start
        + torch.arange(side)[:, None] * length
        + (sample.minimum(count - 1) + 0.5) * length / count
    )
    at, share = at.clamp(min=0).minimum(last), (sample < count) / count
    low = at.long()
    high, first = (low + 1).minimum(last), low[..., :1]
    weights = at.new_zeros(*at.shape[:3], len(sample) + 2)
    weights.scatter_add_(3, low - first, share * (1 - (at - low))).scatter_add_(
        3, high - first, share * (at - low)
    )

    bags = _bags(feature, images, first[..., 0], high[..., -1] + 1)
    along_x, along_y = (values.flatten(0, 2) for values in _per_bin(weights))
    entries = along_x[bags.bins, bags.across] * along_y[bags.bins, bags.down]
    return _reduce(feature, bags, entries, "sum").unflatten(0, (len(boxes), side, side))


def _reduce(feature: Tensor, bags: _Bags, weights: Tensor, how: str) -> Tensor:
    """[B, C] An empty bin gives zeros."""
    table = feature.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
    if not len(bags.cells):
        return (
            table[:0].sum(dim=0).expand(len(bags.starts), -1)
        )  # every rank's graph must reach every level
    bounds, shape = (
        F.pad(bags.starts, (0, 1), value=len(bags.cells)),
        (len(bags.starts), len(table)),
    )
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        matrix = torch.sparse_csr_tensor(bounds, bags.cells, weights, shape, check_invariants=False)
    return torch.sparse.mm(matrix, table, how)


def _bags(feature: Tensor, images: Tensor, first: Tensor, end: Tensor) -> _Bags:
    """The cells of bins that span from `first` to before `end`, each [R, 2, side]."""
    (left, top), (columns, rows) = _per_bin(first), _per_bin(end - first)
    height, width = feature.shape[2:]
    corner, counts = (
        ((images[:, None, None] * height + top) * width + left).flatten(),
        (columns * rows).flatten(),
    )
    starts, bins = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    place, columns = torch.arange(len(bins)) - starts[bins], columns.flatten()[bins]
    across, down = place % columns, place // columns
    return _Bags(starts, corner[bins] + down * width + across, bins, across, down)


def _per_bin(values: Tensor) -> tuple[Tensor, ...]:
    """[R, 2, side, ...] to the values for x and for y, each [R, side, side, ...]."""
    return torch.broadcast_tensors(values[:, 0, None], values[:, 1, :, None])


def _extent(feature: Tensor) -> Tensor:
    return torch.tensor([[feature.shape[3]], [feature.shape[2]]])
