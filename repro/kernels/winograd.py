"""3x3 convolutions with padding 1, for the cases that PyTorch's CPU kernels are slow at. Maps are channels-last.

At stride 1 this is Winograd's F(4x4, 3x3), which cuDNN also uses: 36 products for 16 cells instead of 144. A tile
is transformed by weighted sums of its cells, and each cell is a row of a table, so a transform is an embedding bag.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

_TILE, _POINTS = 4, 36  # the side of the cells that a tile writes, and the 6x6 that it reads
_TILES_AT_ONCE = 1100  # bounds memory


def _values_at_points(terms: int) -> Any:
    """[6, terms] Evaluates a polynomial at five points and at infinity. These points keep rounding small."""
    return np.vstack([np.vander([0, 1, -1, 2, -0.5], terms, increasing=True), np.eye(terms)[-1]])


# Each acts on both axes of a flattened tile: [36, 36], [36, 9] and [16, 36].
_FROM_INPUT, _FROM_KERNEL, _TO_OUTPUT = (
    torch.from_numpy(np.kron(matrix, matrix))
    for matrix in (
        np.linalg.inv(_values_at_points(6)).T,
        _values_at_points(3),
        _values_at_points(_TILE).T,
    )
)


class Conv3x3(torch.autograd.Function):
    """At a stride above 1, only the kernel's gradient is our own: PyTorch's takes up to six times as long."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride = stride
        return (
            _winograd(x, weight, bias)
            if stride == 1
            else F.conv2d(x, weight, bias, stride, padding=1)
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), stride, wanted = (
            context.saved_tensors,
            context.stride,
            context.needs_input_grad,
        )
        of_x = of_weight = None
        if wanted[0] and stride == 1:
            of_x = _winograd(gradient, weight.transpose(0, 1).flip(2, 3), x.new_zeros(()))
        elif wanted[0]:
            of_x = conv2d_input(x.shape, weight, gradient, stride, padding=1)
        if wanted[1]:
            taps = (
                _taps_by_winograd(x, gradient)
                if stride == 1
                else _taps_one_by_one(x, gradient, stride)
            )
            of_weight = (
                taps.unflatten(0, (3, 3))
                .permute(2, 3, 0, 1)
                .contiguous(memory_format=torch.channels_last)
            )
        return of_x, of_weight, gradient.sum(dim=(0, 2, 3)) if wanted[2] else None, None


def as_map(rows: Tensor) -> Tensor:
    """[T, C] as a channels-last map [1, C, 1, T]. On some chips a 1x1 convolution is twice as fast as `matmul`."""
    return rows.contiguous()[None, None].permute(0, 3, 1, 2)


def pointwise_dilation() -> int:
    """On one thread, PyTorch gives an undilated 1x1 convolution to a slow kernel. Dilating one changes nothing."""
    return 2 if torch.get_num_threads() == 1 else 1


def _winograd(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    count, channels, height, width = x.shape
    kernels = _FROM_KERNEL.to(x) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    kernels, parts = kernels.view(-1, 1, 1, channels).permute(0, 3, 1, 2), []
    for tiles in _transformed_tiles(x, _FROM_INPUT, border=1):
        # The 36 matrix products, as the groups of one convolution.
        products = F.conv2d(
            as_map(tiles.flatten(1)), kernels, None, 1, 0, pointwise_dilation(), _POINTS
        )
        table = products.permute(0, 2, 3, 1).reshape(-1, len(weight))
        parts.append(
            _weighted_sums(
                table, torch.arange(0, len(table), _POINTS), torch.arange(_POINTS), _TO_OUTPUT
            )
        )

    rows, columns = -(-height // _TILE), -(-width // _TILE)
    result = x.new_empty(count, rows * _TILE, columns * _TILE, len(weight))
    bands = result.view(-1, _TILE, columns, _TILE, len(weight)).transpose(1, 2)
    for band, cells in zip(
        bands.split([len(part) // columns for part in parts]), parts, strict=True
    ):
        torch.add(cells.view(band.shape), bias, out=band)
    # Detached, because autograd forbids changing in place a view that a custom function has returned.
    return result[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()


def _taps_by_winograd(x: Tensor, gradient: Tensor) -> Tensor:
    """[9, outputs, inputs] The gradient of the kernel."""
    tiles = (
        _transformed_tiles(x, _FROM_INPUT, border=1),
        _transformed_tiles(gradient, _TO_OUTPUT.T, border=0),
    )
    parts = (
        _products(inputs.unbind(1), outputs.unbind(1))
        for inputs, outputs in zip(*tiles, strict=True)
    )
    return torch.tensordot(_FROM_KERNEL.T.to(x), sum(parts, next(parts)), dims=1)


def _taps_one_by_one(x: Tensor, gradient: Tensor, stride: int) -> Tensor:
    windows = (
        F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, stride).unfold(2, 3, stride)
    )
    inputs = (windows[..., row, column].flatten(0, 2) for row in range(3) for column in range(3))
    return _products(inputs, [gradient.permute(0, 2, 3, 1).flatten(0, 2)] * 9)


def _products(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Tensor:
    """[P, O, I] `b.T @ a` for P pairs of a [T, I] and b [T, O]."""
    products = [
        conv2d_weight(
            as_map(a), (b.shape[1], a.shape[1], 1, 1), as_map(b), dilation=pointwise_dilation()
        )
        for a, b in zip(inputs, outputs, strict=True)
    ]
    return torch.stack(products)[..., 0, 0]


def _transformed_tiles(x: Tensor, matrix: Tensor, border: int) -> Iterator[Tensor]:
    """[T, 36, C] for some rows of tiles at a time, each tile read with `border` cells around it."""
    padding = [side for length in x.shape[:1:-1] for side in (border, border + -length % _TILE)]
    padded = (
        F.pad(x.permute(0, 2, 3, 1), [0, 0, *padding]) if any(padding) else x.permute(0, 2, 3, 1)
    )
    cells, side = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3]), _TILE + 2 * border
    corners = cells.unfold(1, side, _TILE).unfold(2, side, _TILE)[..., 0, 0].flatten(0, 1)
    table, steps = padded.detach().flatten(0, 2).contiguous(), cells[0, :side, :side].flatten()
    for some in corners.chunk(-(-corners.numel() // _TILES_AT_ONCE)):
        yield _weighted_sums(table, some.flatten(), steps, matrix)


def _weighted_sums(table: Tensor, corners: Tensor, steps: Tensor, matrix: Tensor) -> Tensor:
    """[T, Q, C] `matrix` [Q, K] times the rows `corner + steps` [K] of `table`, for each of `corners` [T]."""
    used = matrix.abs() > 1e-12
    rows = (corners.int()[:, None] + steps.int().expand_as(used)[used]).flatten()
    lengths, weights = (
        used.sum(dim=1).repeat(len(corners)),
        matrix[used].to(table).repeat(len(corners)),
    )
    sums = F.embedding_bag(
        rows, table, (lengths.cumsum(0) - lengths).int(), mode="sum", per_sample_weights=weights
    )
    return sums.view(len(corners), len(matrix), -1)
