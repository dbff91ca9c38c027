"""Feature maps that are computed only at the cells that are read. A cell is (image, row, column)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.convolution import eager_on_cpu


class LazyMap(NamedTuple):
    size: tuple[int, ...]  # height, width
    compute: Callable[[Tensor], Tensor]  # from cells [U, 3] inside the map to their values [U, C]

    def read(self, cells: Tensor) -> Tensor:
        """[..., C] at the cells [..., 3], and zero outside the map, where a convolution would read its padding."""
        (height, width), (image, row, column) = self.size, cells.unbind(-1)
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        if not eager_on_cpu(
            cells
        ):  # shapes must stay fixed, so a cell is computed as often as it is read
            values = self.compute((cells * inside[..., None]).flatten(0, -2))
            return values.unflatten(0, inside.shape) * inside[..., None]

        numbers, position = (((image * height + row) * width + column) * inside).unique(
            return_inverse=True
        )
        numbers = F.pad(numbers, (0, _slots(len(numbers)) - len(numbers)))
        distinct = numbers // (height * width), numbers // width % height, numbers % width
        values = F.pad(
            self.compute(torch.stack(distinct, dim=1)), (0, 0, 0, 1)
        )  # and a row of zeros
        return F.embedding(position.where(inside, len(numbers)), values)

    def patches(self, cells: Tensor, spacing: int = 1) -> Tensor:
        """[U, 3, 3, C] around the cells [U, 3] of the map that keeps one row and column in every `spacing`."""
        image, row, column = cells[:, :, None, None].unbind(1)
        steps = torch.arange(-1, 2, device=cells.device)
        around = image, (row + steps[:, None]) * spacing, (column + steps) * spacing
        return self.read(torch.stack(torch.broadcast_tensors(*around), dim=-1))


def whole(feature: Tensor) -> LazyMap:
    """A map [N, C, H, W] that has been computed already."""
    return LazyMap(feature.shape[2:], partial(take, feature))


def take(feature: Tensor, cells: Tensor) -> Tensor:
    """[U, C] from `feature` [N, C, H, W], with no copy of it if it is channels-last."""
    (_, channels, height, width), (image, row, column) = feature.shape, cells.unbind(1)
    return F.embedding(
        (image * height + row) * width + column, feature.permute(0, 2, 3, 1).reshape(-1, channels)
    )


def parents(cells: Tensor) -> Tensor:
    """[U, 3] The cells of the next coarser map that nearest-neighbour upsampling copies into these."""
    return torch.cat([cells[:, :1], cells[:, 1:] // 2], dim=1)


def cut_patches(features: dict[int, Tensor], cells: dict[int, Tensor]) -> dict[int, Tensor]:
    """{level: [U, 3, 3, C]} The zero-padded neighbourhood of each cell."""
    return {level: whole(features[level]).patches(centres) for level, centres in cells.items()}


def _slots(count: int) -> int:
    """`count` rounded up to one of a few numbers, since each new shape costs a kernel its compilation and memory."""
    step = 1 << max(6, count.bit_length() - 3)
    return count + -count % step
