"""PyTorch's convolution, with the kernel's gradient as a matrix product for each of its positions.

PyTorch's own takes up to six times as long on a CPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.pointwise import as_rows, kernel_gradients, pointwise_dilation


class TapByTap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        context.save_for_backward(x, weight)
        side = weight.shape[-1]
        dilation = pointwise_dilation() if side == 1 else 1
        context.geometry = stride, side // 2, dilation
        return F.conv2d(x, weight, bias, *context.geometry)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_x, _, needs_bias, _ = context.needs_input_grad
        stride, padding, dilation = ([value, value] for value in context.geometry)
        # `torch.nn.grad.conv2d_input` never sees the map, and would copy it to another layout.
        of_x, _, _ = torch.ops.aten.convolution_backward(
            gradient,
            x,
            weight,
            bias_sizes=None,
            stride=stride,
            padding=padding,
            dilation=dilation,
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=[needs_x, False, False],
        )
        rows = as_rows(gradient)
        of_weight = _kernel_gradient(x, rows, weight.shape[-1], stride[0])
        return of_x, of_weight, rows.sum(dim=0) if needs_bias else None, None


def _kernel_gradient(x: Tensor, gradient: Tensor, side: int, stride: int) -> Tensor:
    """[O, I, side, side] from the map `x` [N, I, H, W] and the result's `gradient` [cells, O]."""
    padded = F.pad(x, [side // 2] * 4) if side > 1 else x
    windows = padded.unfold(2, side, stride).unfold(3, side, stride)  # [N, I, H, W, side, side]
    taps = [
        kernel_gradients(as_rows(windows[..., row, column])[:, None], gradient[:, None])[0]
        for row in range(side)
        for column in range(side)
    ]
    return torch.stack(taps, dim=1).unflatten(1, (side, side)).permute(0, 3, 1, 2)
