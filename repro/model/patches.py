"""Small square patches of a feature map. Channels come last."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class Window(NamedTuple):
    """The cells of S patches. The fields broadcast to [S, side, side], and may lie outside the map."""

    image: Tensor
    row: Tensor
    column: Tensor

    @classmethod
    def around(cls, cells: Tensor, radius: int) -> Self:
        """`cells` [S, 3] holds image, row and column."""
        image, row, column = cells[:, :, None, None].unbind(dim=1)
        steps = torch.arange(-radius, radius + 1, device=cells.device)
        return cls(image, row + steps[:, None], column + steps)

    def parents(self) -> "Window":
        """The cells of the next coarser map that nearest-neighbour upsampling copies into these."""
        return Window(self.image, self.row // 2, self.column // 2)

    def inside(self, feature: Tensor) -> Tensor:
        """[S, side, side, 1] Zero where a convolution over `feature` would read its padding, and one elsewhere."""
        height, width = feature.shape[-2:]
        inside = (self.row >= 0) & (self.row < height) & (self.column >= 0) & (self.column < width)
        return inside[..., None].to(feature.dtype)

    def take(self, feature: Tensor) -> Tensor:
        """[S, side, side, C] from `feature` [N, C, H, W]. Cells outside repeat the edge."""
        _, channels, height, width = feature.shape
        index = (self.image * height + self.row.clamp(0, height - 1)) * width + self.column.clamp(0, width - 1)
        return F.embedding(index, feature.permute(0, 2, 3, 1).reshape(-1, channels))  # no copy when channels-last


def scaled(cells: Tensor, factor: float) -> Tensor:
    """[S, 3] The same places on a map with `factor` times as many rows and columns."""
    return torch.cat([cells[:, :1], (cells[:, 1:] * factor).long()], dim=1)


def upsampled(coarse: Tensor, cells: Tensor, radius: int) -> Tensor:
    """[S, side, side, C] Patches around `cells`, by nearest neighbour from the `coarse` ones around their parents."""
    _, row, column = Window.around(cells % 2, radius).parents()
    own, middle = torch.arange(len(cells), device=cells.device)[:, None, None], coarse.shape[1] // 2
    return Window(own, middle + row, middle + column).take(coarse.permute(0, 3, 1, 2))


def cut_patches(features: dict[int, Tensor], cells: dict[int, Tensor]) -> dict[int, Tensor]:
    """{level: [S, 3, 3, C]} The zero-padded neighbourhood of each cell."""
    windows = {level: Window.around(centres, radius=1) for level, centres in cells.items()}
    return {k: window.take(features[k]) * window.inside(features[k]) for k, window in windows.items()}
