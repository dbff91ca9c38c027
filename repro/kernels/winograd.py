"""3x3 convolutions with padding 1, for the cases that PyTorch's CPU kernels are slow at.

At stride 1 this is Winograd's F(4x4, 3x3), which cuDNN also uses: 36 products for 16 cells instead
of 144. A tile is transformed by weighted sums of its cells. Maps are channels-last, so each cell is
a row of a table, and a transform is an embedding bag. T is a number of tiles or of cells.
"""

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.grad import conv2d_input

from repro.kernels.pointwise import as_map, kernel_gradient, pointwise_dilation

_TILE = 4  # a tile writes 4x4 cells
_POINTS = 36  # and reads 6x6
_TILES_AT_ONCE = 1100  # bounds memory


def _values_at_points(terms: int) -> NDArray[Any]:
    """[6, terms] Evaluates a polynomial at infinity and at five points that keep rounding small."""
    at_points = np.vander([0, 1, -1, 2, -0.5], terms, increasing=True)
    at_infinity = np.eye(terms)[-1]
    return np.vstack([at_points, at_infinity])


def _on_both_axes(matrix: NDArray[Any]) -> Tensor:
    """The matrix that does this to the rows and the columns of a flattened tile."""
    return torch.from_numpy(np.kron(matrix, matrix))


_FROM_INPUT = _on_both_axes(np.linalg.inv(_values_at_points(6)).T)  # [36, 36]
_FROM_KERNEL = _on_both_axes(_values_at_points(3))  # [36, 9]
_TO_OUTPUT = _on_both_axes(_values_at_points(_TILE).T)  # [16, 36]


class Conv3x3(torch.autograd.Function):
    """At a stride above 1 only the kernel's gradient is ours.

    PyTorch's takes up to six times as long.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride = stride
        if stride == 1:
            return _winograd(x, weight, bias)
        return F.conv2d(x, weight, bias, stride, padding=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_x, needs_weight, needs_bias, _ = context.needs_input_grad
        return (
            _input_gradient(x, weight, gradient, context.stride) if needs_x else None,
            _gradient_of_taps(x, gradient, context.stride) if needs_weight else None,
            gradient.sum(dim=(0, 2, 3)) if needs_bias else None,
            None,
        )


def _winograd(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[N, outputs, H, W] The convolution at stride 1."""
    count, inputs, height, width = x.shape
    outputs = len(weight)
    kernels = _FROM_KERNEL.to(x) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    kernels = kernels.view(-1, 1, 1, inputs).permute(0, 3, 1, 2)  # [36 * outputs, inputs, 1, 1]

    parts = []  # each [T, 16, outputs], for whole rows of tiles
    for tiles in _transformed_tiles(x, _FROM_INPUT, border=1):
        # The 36 matrix products, as the groups of one convolution.
        products = F.conv2d(
            as_map(tiles.flatten(1)), kernels, dilation=pointwise_dilation(), groups=_POINTS
        )
        table = products.permute(0, 2, 3, 1).reshape(-1, outputs)
        tile_starts = torch.arange(0, len(table), _POINTS)
        parts.append(_weighted_sums(table, tile_starts, torch.arange(_POINTS), _TO_OUTPUT))

    # Adding the bias also moves each tile's cells to their place in the map.
    rows = math.ceil(height / _TILE)
    columns = math.ceil(width / _TILE)
    result = x.new_empty(count, rows * _TILE, columns * _TILE, outputs)
    by_tile = result.view(-1, _TILE, columns, _TILE, outputs).transpose(1, 2)
    bands = by_tile.split([len(part) // columns for part in parts])
    for band, part in zip(bands, parts, strict=True):
        torch.add(part.view(band.shape), bias, out=band)
    # Detached, because autograd forbids changing in place a view that a custom function returned.
    return result[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()


def _input_gradient(x: Tensor, weight: Tensor, gradient: Tensor, stride: int) -> Tensor:
    if stride == 1:
        return _winograd(gradient, weight.transpose(0, 1).flip(2, 3), bias=x.new_zeros(()))
    return conv2d_input(x.shape, weight, gradient, stride, padding=1)


def _gradient_of_taps(x: Tensor, gradient: Tensor, stride: int) -> Tensor:
    """[outputs, inputs, 3, 3] A tap is one of the kernel's nine positions."""
    taps = _taps_by_winograd(x, gradient) if stride == 1 else _taps_directly(x, gradient, stride)
    kernel = taps.unflatten(0, (3, 3)).permute(2, 3, 0, 1)
    return kernel.contiguous(memory_format=torch.channels_last)


def _taps_by_winograd(x: Tensor, gradient: Tensor) -> Tensor:
    """[9, outputs, inputs]"""
    input_tiles = _transformed_tiles(x, _FROM_INPUT, border=1)
    output_tiles = _transformed_tiles(gradient, _TO_OUTPUT.T, border=0)
    parts = (
        _products(inputs.unbind(1), outputs.unbind(1))
        for inputs, outputs in zip(input_tiles, output_tiles, strict=True)
    )
    return torch.tensordot(_FROM_KERNEL.T.to(x), reduce(torch.add, parts), dims=1)


def _taps_directly(x: Tensor, gradient: Tensor, stride: int) -> Tensor:
    """[9, outputs, inputs]"""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    windows = padded.unfold(1, 3, stride).unfold(2, 3, stride)  # [N, rows, columns, C, 3, 3]
    inputs = (windows[..., row, column].flatten(0, 2) for row in range(3) for column in range(3))
    outputs = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    return _products(inputs, [outputs] * 9)


def _products(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Tensor:
    """[P, O, I] `b.T @ a` for P pairs of a [T, I] and b [T, O]."""
    return torch.stack([kernel_gradient(a, b) for a, b in zip(inputs, outputs, strict=True)])


def _transformed_tiles(x: Tensor, matrix: Tensor, border: int) -> Iterator[Tensor]:
    """[T, 36, C] for a few rows of tiles at a time, each read with `border` cells around it."""
    height, width = x.shape[2:]
    right = border + -width % _TILE  # up to whole tiles
    bottom = border + -height % _TILE
    padded = x.permute(0, 2, 3, 1)
    if right or bottom:
        padded = F.pad(padded, (0, 0, border, right, border, bottom))
    table = padded.detach().flatten(0, 2).contiguous()

    # As rows of the table: each tile's first cell, and the steps from there to its other cells.
    side = _TILE + 2 * border
    cells = torch.arange(len(table)).view(padded.shape[:3])
    corners = cells.unfold(1, side, _TILE).unfold(2, side, _TILE)[..., 0, 0].flatten(0, 1)
    steps = cells[0, :side, :side].flatten()
    for band in corners.chunk(math.ceil(corners.numel() / _TILES_AT_ONCE)):
        yield _weighted_sums(table, band.flatten(), steps, matrix)


def _weighted_sums(table: Tensor, corners: Tensor, steps: Tensor, matrix: Tensor) -> Tensor:
    """[T, Q, C] For each of `corners` [T], `matrix` [Q, K] times `table[corner + steps]` [K, C]."""
    nonzero = matrix.abs() > 1e-12
    rows = (corners.int()[:, None] + steps.int().expand_as(nonzero)[nonzero]).flatten()
    weights = matrix[nonzero].to(table).repeat(len(corners))
    bag_lengths = nonzero.sum(dim=1).repeat(len(corners))
    bag_starts = (bag_lengths.cumsum(0) - bag_lengths).int()
    sums = F.embedding_bag(rows, table, bag_starts, mode="sum", per_sample_weights=weights)
    return sums.view(len(corners), len(matrix), -1)
