"""The transforms of Winograd's F(4x4, 3x3), between a tile's cells and its 36 points.

They are weighted sums of rows of channels, with many weights zero: an embedding bag.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


class _Transform:
    """Applies `matrix` to the rows and to the columns of each tile."""

    def __init__(self, matrix: NDArray[Any]) -> None:
        on_both_axes = torch.from_numpy(np.kron(matrix, matrix))  # [Q, K]
        is_term = on_both_axes.abs() > 1e-12
        self.weights = on_both_axes[is_term]
        self.sources = is_term.nonzero()[:, 1].int()
        lengths = is_term.sum(dim=1)
        self.starts = (lengths.cumsum(0) - lengths).int()

    def __call__(self, tiles: Tensor) -> Tensor:
        """[T, K, C] to [T, Q, C]."""
        count, cells, channels = tiles.shape
        numbers = torch.arange(count, dtype=torch.int32)[:, None]
        if tiles.transpose(0, 1).is_contiguous():  # as a batched matrix product leaves them
            table = tiles.transpose(0, 1).view(-1, channels)
            rows = numbers + self.sources * count
        else:
            table = tiles.contiguous().view(-1, channels)
            rows = numbers * cells + self.sources
        starts = numbers * len(self.weights) + self.starts
        weights = self.weights.to(tiles).repeat(count)
        sums = F.embedding_bag(
            rows.flatten(), table.detach(), starts.flatten(), mode="sum", per_sample_weights=weights
        )
        return sums.view(count, -1, channels)


def _values_at_points(terms: int) -> NDArray[Any]:
    """[6, terms] Evaluates a polynomial at infinity and at five points that keep rounding small.

    Points of opposite sign leave more zeros in the transforms.
    """
    at_points = np.vander([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], terms, increasing=True)
    at_infinity = np.eye(terms)[-1]
    return np.vstack([at_points, at_infinity])


from_input = _Transform(np.linalg.inv(_values_at_points(6)).T)
from_kernel = _Transform(_values_at_points(3))
to_output = _Transform(_values_at_points(4).T)
# Their transposes, for the kernel's gradient
from_output = _Transform(_values_at_points(4))
to_kernel = _Transform(_values_at_points(3).T)
