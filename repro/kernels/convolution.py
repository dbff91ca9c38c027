"""Convolutions, each by the route that is quickest on its device. All routes are one function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.kernels.pointwise import as_kernel, as_map, as_rows, has_only_avx2, pointwise_dilation
from repro.kernels.tap_by_tap import TapByTap
from repro.kernels.winograd import Winograd

_LARGE_MAP = 750_000  # values; on fewer, PyTorch's 3x3 kernels are the quickest
_SMALL_MAP = 200_000  # the same with AVX2 alone, where they are slower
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
    if not eager_on_cpu(x):
        return F.conv2d(x, weight, bias, stride, padding=kernel // 2)
    if kernel == 3 and stride == 1 and _winograd_is_quicker(x, weight):
        return Winograd.apply(x, weight, bias)
    if _has_slow_gradient(x, weight, stride):
        # Autocast does not reach into a backward pass, so that is given the narrowed tensors.
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return TapByTap.apply(x.to(dtype), weight.to(dtype), bias.to(dtype), stride)
    dilation = pointwise_dilation() if kernel == 1 else 1
    return F.conv2d(x, weight, bias, stride, kernel // 2, dilation)


def _winograd_is_quicker(x: Tensor, weight: Tensor) -> bool:
    """Its saving outweighs its transforms only with many channels and cells."""
    if _PLAIN.get() or torch.is_autocast_enabled("cpu"):  # 16 bits are too few for the transforms
        return False
    count, channels, height, width = x.shape
    if has_only_avx2():
        is_wide = channels >= 128 and count * height * width >= channels
        return x.numel() >= _SMALL_MAP and (is_wide or _is_trained(weight))
    is_wide = channels >= 128 and count * height * width >= 10 * channels
    return x.numel() >= _LARGE_MAP and is_wide and min(height, width) > 7


def _has_slow_gradient(x: Tensor, weight: Tensor, stride: int) -> bool:
    if not _is_trained(weight):
        return False
    if _prefers_blas():
        return x.numel() >= _SMALL_MAP
    return weight.shape[-1] == 3 and stride > 1 and x.numel() >= _LARGE_MAP


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _prefers_blas() -> bool:
    return has_only_avx2() and not torch.is_autocast_enabled("cpu")


def linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` of [T, C], which some CPUs do more quickly as a 1x1 convolution."""
    if not eager_on_cpu(rows) or not len(rows) or _prefers_blas():
        return F.linear(rows, weight, bias)
    return as_rows(conv2d(as_map(rows), as_kernel(weight), bias))
