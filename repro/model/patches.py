"""Feature maps that are computed only at the cells that are read.

A cell is (image, row, column), and a patch is the 3x3 cells around one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.convolution import eager_on_cpu
from repro.kernels.pointwise import as_rows


class LazyMap(NamedTuple):
    size: tuple[int, ...]  # height, width
    compute: Callable[[Tensor], Tensor]  # from cells [U, 3] inside the map to their values [U, C]

    def read(self, cells: Tensor) -> Tensor:
        """[..., C] at the cells [..., 3]. Outside the map it is zero, as padding is."""
        height, width = self.size
        _, row, column = cells.unbind(-1)
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        if eager_on_cpu(cells):
            return self._read_each_once(cells, inside)

        # Shapes must stay fixed, so a cell is computed as often as it is read.
        values = self.compute((cells * inside[..., None]).flatten(0, -2))
        return values.unflatten(0, inside.shape) * inside[..., None]

    def patches(self, cells: Tensor, spacing: int = 1) -> Tensor:
        """[U, 3, 3, C] around the cells [U, 3].

        With a `spacing` of 2, they are those of the map that keeps every second row and column.
        """
        image, row, column = cells[:, :, None, None].unbind(1)
        steps = torch.arange(-1, 2, device=cells.device)
        rows = (row + steps[:, None]) * spacing
        columns = (column + steps) * spacing
        return self.read(torch.stack(torch.broadcast_tensors(image, rows, columns), dim=-1))

    def _read_each_once(self, cells: Tensor, inside: Tensor) -> Tensor:
        height, width = self.size
        numbers = _cell_numbers(cells, height, width) * inside
        distinct, positions = numbers.unique(return_inverse=True)
        distinct = F.pad(distinct, (0, _slots(len(distinct)) - len(distinct)))

        image = distinct // (height * width)
        row = distinct // width % height
        column = distinct % width
        values = self.compute(torch.stack([image, row, column], dim=1))
        values = F.pad(values, (0, 0, 0, 1))  # a last row of zeros, for the cells outside
        return F.embedding(positions.where(inside, len(distinct)), values)


def whole(feature: Tensor) -> LazyMap:
    """A map [N, C, H, W] that has been computed already."""
    return LazyMap(feature.shape[2:], partial(take, feature))


def take(feature: Tensor, cells: Tensor) -> Tensor:
    """[U, C] from `feature` [N, C, H, W], with no copy of it if it is channels-last."""
    height, width = feature.shape[2:]
    return F.embedding(_cell_numbers(cells, height, width), as_rows(feature))


def parents(cells: Tensor) -> Tensor:
    """[U, 3] The cells of the next coarser map that upsampling copies into these."""
    return torch.cat([cells[:, :1], cells[:, 1:] // 2], dim=1)


def cut_patches(features: dict[int, Tensor], cells: dict[int, Tensor]) -> dict[int, Tensor]:
    """{level: [U, 3, 3, C]} The zero-padded neighbourhood of each cell."""
    return {level: whole(features[level]).patches(centres) for level, centres in cells.items()}


def _cell_numbers(cells: Tensor, height: int, width: int) -> Tensor:
    image, row, column = cells.unbind(-1)
    return (image * height + row) * width + column


def _slots(count: int) -> int:
    """`count`, rounded up to one of four numbers per doubling and to a multiple of 64.

    Each new shape costs a kernel its compilation and memory.
    """
    step = 2 ** max(6, count.bit_length() - 3)
    return count + -count % step
