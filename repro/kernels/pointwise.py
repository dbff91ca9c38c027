"""Matrix products and 1x1 convolutions, which are one thing, by whichever library is quicker.

With AVX-512, oneDNN's convolutions can be twice as fast as BLAS. With AVX2 alone the two are level,
but for a kernel's gradient, where BLAS is half as fast again.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight


@cache
def has_only_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def as_map(rows: Tensor) -> Tensor:
    """[T, C] as a channels-last map [1, C, 1, T]."""
    return rows.contiguous()[None, None].permute(0, 3, 1, 2)


def pointwise_dilation() -> int:
    """On one thread, PyTorch gives an undilated 1x1 convolution to a slow kernel.

    Dilating a 1x1 kernel changes nothing else.
    """
    return 2 if torch.get_num_threads() == 1 else 1


def kernel_gradient(inputs: Tensor, gradient: Tensor) -> Tensor:
    """[O, I] `gradient.T @ inputs`, for `inputs` [T, I] and `gradient` [T, O]."""
    if has_only_avx2():
        return gradient.T @ inputs
    shape = (gradient.shape[1], inputs.shape[1], 1, 1)
    kernel = conv2d_weight(as_map(inputs), shape, as_map(gradient), dilation=pointwise_dilation())
    return kernel[..., 0, 0]


class Conv1x1(torch.autograd.Function):
    """PyTorch's, with the gradient of `kernel_gradient`."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride = stride
        return F.conv2d(x, weight, bias, stride, dilation=pointwise_dilation())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_x, _, needs_bias, _ = context.needs_input_grad
        stride = context.stride
        of_x = None
        if needs_x:
            of_x = conv2d_input(x.shape, weight, gradient, stride, dilation=pointwise_dilation())
        rows = _as_rows(gradient)
        of_weight = kernel_gradient(_as_rows(x[..., ::stride, ::stride]), rows).view_as(weight)
        return of_x, of_weight, rows.sum(dim=0) if needs_bias else None, None


def _as_rows(maps: Tensor) -> Tensor:
    """[N * H * W, C]"""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)
