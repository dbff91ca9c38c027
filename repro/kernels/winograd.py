"""3x3 convolutions with stride and padding 1, by Winograd's F(4x4, 3x3), which cuDNN also uses.

A tile writes 4x4 cells and reads 6x6, and takes 36 products where the plain method takes 144. Maps
are channels-last, so each cell is a row of a table.

Shapes: T tiles, I input channels and O output channels.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels import tile_transforms as transforms
from repro.kernels.pointwise import as_rows, kernel_gradients, products

_TILE = 4
_VALUES_AT_ONCE = 200_000  # tiles times channels; bounds memory


class Winograd(torch.autograd.Function):
    """Tiles whose gradient is zero are skipped. On a pyramid, those are all that no RoI reads."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _convolve(x, weight, _tiles(x), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_x, needs_weight, needs_bias = context.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        tiles = _tiles(x)
        is_nonzero = F.pad(_nonzero_cells(gradient), (0, 1))[tiles]

        of_x = of_weight = None
        if needs_x:
            reversed_kernel = weight.flip(2, 3).transpose(0, 1)
            of_x = _convolve(gradient, reversed_kernel, tiles[is_nonzero.any(dim=1)], bias=None)
        if needs_weight:
            of_weight = _kernel_gradient(x, gradient, tiles[_written(is_nonzero).any(dim=1)])
        return of_x, of_weight, gradient.sum(dim=(0, 2, 3)) if needs_bias else None


def _convolve(x: Tensor, weight: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
    """[N, O, H, W] The convolution at `tiles` [T, 36]. With no bias, other cells are zero."""
    table = as_rows(x).contiguous()
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2)
    kernels = transforms.from_kernel(taps)  # [O, 36, I]

    allocate = x.new_zeros if bias is None else x.new_empty
    result = allocate(len(table) + 1, len(weight))  # the last row takes the cells outside the map
    for batch in _batches(tiles, x):
        inputs = transforms.from_input(_read(table, batch))
        outputs = transforms.to_output(products(inputs, kernels))  # [T, 16, O]
        if bias is not None:
            outputs += bias
        result.index_copy_(0, _written(batch).flatten(), outputs.flatten(0, 1))
    count, _, height, width = x.shape
    # Detached, because autograd forbids changing in place a view that a custom function returned.
    return result[:-1].view(count, height, width, -1).permute(0, 3, 1, 2).detach()


def _kernel_gradient(x: Tensor, gradient: Tensor, tiles: Tensor) -> Tensor:
    """[O, I, 3, 3] summed over `tiles` [T, 36]."""
    input_table, gradient_table = as_rows(x).contiguous(), as_rows(gradient)
    total = None  # [36, O, I]
    for batch in _batches(tiles, x):
        inputs = transforms.from_input(_read(input_table, batch))
        gradients = transforms.from_output(_read(gradient_table, _written(batch)))
        part = kernel_gradients(inputs, gradients)
        total = part if total is None else total.add_(part)
    if total is None:
        return x.new_zeros(gradient.shape[1], x.shape[1], 3, 3)
    taps = transforms.to_kernel(total.transpose(0, 1))
    return taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2)


def _nonzero_cells(gradient: Tensor) -> Tensor:
    """[N * H * W] This norm is quicker than `any`, and no tiny value is lost in it."""
    return as_rows(gradient).norm(1, dim=1) != 0


def _tiles(x: Tensor) -> Tensor:
    """[T, 36] The cells that each tile reads, as rows of the table. One past its end is outside."""
    count, _, height, width = x.shape
    outside = count * height * width
    cells = torch.arange(outside).view(count, height, width)
    right = 1 + -width % _TILE  # up to whole tiles
    bottom = 1 + -height % _TILE
    padded = F.pad(cells, (1, right, 1, bottom), value=outside)
    return padded.unfold(1, 6, _TILE).unfold(2, 6, _TILE).reshape(-1, 36)


def _written(tiles: Tensor) -> Tensor:
    """[T, 16] The middle of each tile [T, 36]."""
    return tiles.view(-1, 6, 6)[:, 1:-1, 1:-1].flatten(1)


def _batches(tiles: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    count = math.ceil(len(tiles) * x.shape[1] / _VALUES_AT_ONCE)
    return tiles.chunk(count) if count else ()


def _read(table: Tensor, cells: Tensor) -> Tensor:
    """[T, K, C] at `cells` [T, K], and zero outside the map."""
    outside = cells.flatten() == len(table)
    values = table.index_select(0, cells.flatten().masked_fill(outside, 0))
    return values.index_fill_(0, outside.nonzero()[:, 0], 0).unflatten(0, cells.shape)
