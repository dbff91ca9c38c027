"""Matrix products and 1x1 convolutions, which are one thing, by whichever library is quicker.

With AVX-512, oneDNN's convolutions can be twice as fast as BLAS. With AVX2 alone the two are level,
but for a kernel's gradient, where BLAS is half as fast again.

Shapes: P separate products of T rows, each from I input channels to O output channels.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight


@cache
def has_only_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def as_map(rows: Tensor) -> Tensor:
    """[T, C] as a channels-last map [1, C, 1, T]."""
    return rows.contiguous()[None, None].permute(0, 3, 1, 2)


def as_rows(maps: Tensor) -> Tensor:
    """[N, C, H, W] as a table [N * H * W, C]."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def as_kernel(weight: Tensor) -> Tensor:
    """[O, I] as a channels-last kernel [O, I, 1, 1]."""
    return weight[:, None, None].permute(0, 3, 1, 2)


def pointwise_dilation() -> int:
    """On one thread, PyTorch gives an undilated 1x1 convolution to a slow kernel.

    Dilating a 1x1 kernel changes nothing else.
    """
    return 2 if torch.get_num_threads() == 1 else 1


def products(inputs: Tensor, kernels: Tensor) -> Tensor:
    """[T, P, O] from `inputs` [T, P, I] and `kernels` [O, P, I]."""
    if has_only_avx2():
        return (inputs.transpose(0, 1) @ kernels.permute(1, 2, 0)).transpose(0, 1)
    count = inputs.shape[1]
    kernel = as_kernel(kernels.transpose(0, 1).flatten(0, 1))
    result = F.conv2d(
        as_map(inputs.flatten(1)), kernel, dilation=pointwise_dilation(), groups=count
    )
    return as_rows(result).unflatten(1, (count, -1))


def kernel_gradients(inputs: Tensor, gradients: Tensor) -> Tensor:
    """[P, O, I] from `inputs` [T, P, I] and the `gradients` [T, P, O] of their products."""
    if has_only_avx2():
        return gradients.permute(1, 2, 0) @ inputs.transpose(0, 1)
    shape = (gradients.shape[2], inputs.shape[2], 1, 1)
    kernels = [
        conv2d_weight(as_map(rows), shape, as_map(gradient), dilation=pointwise_dilation())
        for rows, gradient in zip(inputs.unbind(1), gradients.unbind(1), strict=True)
    ]
    return torch.stack(kernels)[..., 0, 0]
