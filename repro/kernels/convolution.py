"""Convolutions, each by the route that is quickest on its device. All routes are one function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.pointwise import Conv1x1, as_map, has_only_avx2, pointwise_dilation
from repro.kernels.winograd import Conv3x3

_LARGE_MAP = 750_000  # values; on fewer, PyTorch's 3x3 kernels are the quickest
_SMALL_MAP = 200_000  # the same for their gradients with AVX2 alone, which are slow
_PLAIN = ContextVar("plain", default=False)


def eager_on_cpu(tensor: Tensor) -> bool:
    """True where shapes may follow the data, and PyTorch's choice of kernel is worth overruling."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


@contextmanager
def plain_convolutions() -> Iterator[None]:
    """Without Winograd's savings, so that a count of FLOPs is the network's and not a kernel's."""
    with _PLAIN.set(True):
        yield


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    """`F.conv2d` of [N, C, H, W], padded to keep its size at stride 1."""
    kernel = weight.shape[-1]
    channels = x.shape[1]
    if kernel == 1 and stride > 1 and x.is_cpu and channels < 8:
        # With AVX2, oneDNN's backward pass of such a narrow, strided 1x1 convolution is faulty.
        x = x[..., ::stride, ::stride]
        stride = 1
    if kernel == 3 and eager_on_cpu(x) and _our_3x3_is_quicker(x, weight, stride):
        return Conv3x3.apply(x, weight.to(x.dtype), bias.to(x.dtype), stride)
    if kernel == 1 and eager_on_cpu(x) and _has_slow_gradient(x, weight):
        return Conv1x1.apply(x, weight, bias, stride)
    dilation = pointwise_dilation() if kernel == 1 and eager_on_cpu(x) else 1
    return F.conv2d(x, weight, bias, stride, kernel // 2, dilation)


def _has_slow_gradient(x: Tensor, weight: Tensor) -> bool:
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    return is_trained and _prefers_blas() and x.numel() >= _SMALL_MAP


def _prefers_blas() -> bool:
    return has_only_avx2() and not torch.is_autocast_enabled("cpu")


def _our_3x3_is_quicker(x: Tensor, weight: Tensor, stride: int) -> bool:
    if _has_slow_gradient(x, weight):
        return True
    if x.numel() < _LARGE_MAP or _PLAIN.get():
        return False
    if stride > 1:  # only the kernel's gradient gains
        return weight.requires_grad
    if torch.is_autocast_enabled("cpu"):  # 16 bits are too few for Winograd's transforms
        return False
    # Winograd's saving outweighs its transforms only with many channels and cells.
    count, channels, height, width = x.shape
    return channels >= 128 and count * height * width >= 10 * channels and min(height, width) > 7


def linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` of [T, C], which some CPUs do more quickly as a 1x1 convolution."""
    if not eager_on_cpu(rows) or not len(rows) or _prefers_blas():
        return F.linear(rows, weight, bias)
    kernel = weight[:, None, None].permute(0, 3, 1, 2)
    result = conv2d(as_map(rows), kernel, bias)
    return result.permute(0, 2, 3, 1).flatten(0, 2)
