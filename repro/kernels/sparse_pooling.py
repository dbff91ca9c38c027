"""RoIPool and RoIAlign for a CPU, where torchvision's use one thread and read channels far apart.

A bin is the maximum or a weighted sum of a rectangle of cells, and in a channels-last map each cell
is a row of a table. That is a sparse matrix product.

Both take a map [N, C, H, W], each box's image [R] and the boxes [R, 4] in cells of the map, and
return [R, side, side, C]. Along the way, an axis of 2 is (x, y).
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.pointwise import as_rows


class _Bags(NamedTuple):
    """B bins that hold E cells in all."""

    starts: Tensor  # [B] each bin's first entry
    cells: Tensor  # [E] rows of the table
    bins: Tensor  # [E]
    across: Tensor  # [E] the cell's column within its bin
    down: Tensor  # [E] and its row


def roi_pool(feature: Tensor, images: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Caffe's operator: corners round to whole cells, and so do bins, outwards."""
    corners = (boxes.double() + 0.5).floor().long()[..., None]
    start = corners[:, :2]
    bin_length = (corners[:, 2:] - start + 1).clamp(min=1).to(boxes) / side
    edges = torch.arange(side + 1) * bin_length  # [R, 2, side + 1]

    extent = _extent(feature)
    first = (start + edges[..., :-1].floor().long()).minimum(extent)
    end = (start + edges[..., 1:].ceil().long()).minimum(extent)
    bags = _bags(feature, images, first, end)
    pooled = _reduce(feature, bags, feature.new_ones(len(bags.cells)), "amax")
    return pooled.unflatten(0, (len(boxes), side, side))


def roi_align(feature: Tensor, images: Tensor, boxes: Tensor, side: int) -> Tensor:
    """The mean of about one bilinear sample per cell, for boxes within the map.

    A cell's weight is the product of one along x and one along y.
    """
    start = boxes[:, :2, None, None] - 0.5
    bin_length = (boxes[:, 2:] - boxes[:, :2])[..., None, None] / side
    sample_count = bin_length.ceil().clamp(min=1)  # in each bin, along each axis
    last_cell = _extent(feature)[..., None] - 1

    # [R, 2, side, samples] Past its count, a bin repeats its last sample with no share.
    samples = torch.arange(int(sample_count.max()) if len(boxes) else 1)
    bin_start = start + torch.arange(side)[:, None] * bin_length
    within_bin = (samples.minimum(sample_count - 1) + 0.5) * bin_length / sample_count
    position = (bin_start + within_bin).clamp(min=0).minimum(last_cell)
    share = (samples < sample_count) / sample_count

    # [R, 2, side, cells] Each sample gives its share to the two cells around it.
    low = position.long()
    high = (low + 1).minimum(last_cell)
    fraction = position - low
    first = low[..., :1]
    weights = position.new_zeros(*position.shape[:3], len(samples) + 2)
    weights.scatter_add_(3, low - first, share * (1 - fraction))
    weights.scatter_add_(3, high - first, share * fraction)

    bags = _bags(feature, images, first[..., 0], high[..., -1] + 1)
    along_x, along_y = (values.flatten(0, 2) for values in _per_bin(weights))
    entries = along_x[bags.bins, bags.across] * along_y[bags.bins, bags.down]
    return _reduce(feature, bags, entries, "sum").unflatten(0, (len(boxes), side, side))


def _reduce(feature: Tensor, bags: _Bags, weights: Tensor, reduction: str) -> Tensor:
    """[B, C] from the cells' `weights` [E]. An empty bin gives zeros."""
    table = as_rows(feature).contiguous()
    bin_count = len(bags.starts)
    if not len(bags.cells):
        # Zeros that depend on the map, because every rank's graph must reach every level.
        return table[:0].sum(dim=0).expand(bin_count, -1)
    bounds = F.pad(bags.starts, (0, 1), value=len(bags.cells))
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        matrix = torch.sparse_csr_tensor(
            bounds, bags.cells, weights, (bin_count, len(table)), check_invariants=False
        )
    return torch.sparse.mm(matrix, table, reduction)


def _bags(feature: Tensor, images: Tensor, first: Tensor, end: Tensor) -> _Bags:
    """The cells of bins that span from `first` to before `end`, each [R, 2, side]."""
    height, width = feature.shape[2:]
    left, top = _per_bin(first)
    columns, rows = _per_bin(end - first)
    first_cells = ((images[:, None, None] * height + top) * width + left).flatten()
    counts = (columns * rows).flatten()
    starts = counts.cumsum(0) - counts

    bins = torch.repeat_interleave(counts)
    place_in_bin = torch.arange(len(bins)) - starts[bins]
    bin_width = columns.flatten()[bins]
    across = place_in_bin % bin_width
    down = place_in_bin // bin_width
    return _Bags(starts, first_cells[bins] + down * width + across, bins, across, down)


def _per_bin(values: Tensor) -> tuple[Tensor, ...]:
    """[R, 2, side, ...] to the values for x and for y, each [R, side, side, ...]."""
    return torch.broadcast_tensors(values[:, 0, None], values[:, 1, :, None])


def _extent(feature: Tensor) -> Tensor:
    """[2, 1] The map's width and height."""
    height, width = feature.shape[2:]
    return torch.tensor([[width], [height]])
