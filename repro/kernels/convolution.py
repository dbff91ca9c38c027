"""Convolutions, each by the route that is quickest on its device. Every route is the same function."""

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.winograd import Conv3x3, as_map, pointwise_dilation

_LARGE_MAP = 750_000  # values; on fewer, PyTorch's own 3x3 kernels are the quickest


def eager_on_cpu(tensor: Tensor) -> bool:
    """True where shapes may follow the data, and PyTorch's own choice of kernel is worth overruling."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    """`F.conv2d` of [N, C, H, W], padded to keep its size at stride 1."""
    count, channels, height, width = x.shape
    if weight.shape[-1] == 1 and stride > 1 and x.is_cpu and channels < 8:
        # With AVX2, oneDNN's backward pass of such a narrow, strided 1x1 convolution is faulty.
        x, stride = x[..., ::stride, ::stride], 1
    if weight.shape[-1] == 3 and eager_on_cpu(x) and x.numel() >= _LARGE_MAP:
        # Winograd's saving outweighs its transforms only with many channels and cells. 16 bits are too few for it.
        winograd = (
            channels >= 128 and count * height * width >= 10 * channels and min(height, width) > 7
        )
        if (
            (winograd and not torch.is_autocast_enabled("cpu"))
            if stride == 1
            else weight.requires_grad
        ):
            return Conv3x3.apply(x, weight.to(x.dtype), bias.to(x.dtype), stride)
    dilation = pointwise_dilation() if weight.shape[-1] == 1 and eager_on_cpu(x) else 1
    return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, dilation)


def max_pool(x: Tensor) -> Tensor:
    """3x3 at stride 2, with padding 1. PyTorch's CPU kernel also works out indices, and slowly in 16 bits."""
    if not eager_on_cpu(x) or x.requires_grad or x.shape[2] % 2 or x.shape[3] % 2:
        return F.max_pool2d(x, 3, stride=2, padding=1)
    x = x.permute(0, 2, 3, 1)
    for axis in (1, 2):
        even, odd = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        x, others = even.maximum(odd), even.shape[axis] - 1
        x.narrow(axis, 1, others).clamp_(min=odd.narrow(axis, 0, others))
    return x.permute(0, 3, 1, 2)


def linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not eager_on_cpu(rows) or not len(rows):
        return F.linear(rows, weight, bias)
    return (
        conv2d(as_map(rows), weight[:, None, None].permute(0, 3, 1, 2), bias)
        .permute(0, 2, 3, 1)
        .flatten(0, 2)
    )
