"""ResNet with frozen batch norm, folded into each convolution as it runs."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.kernels.convolution import conv2d
from repro.settings.recipe import Backbone

BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class FrozenNorm(nn.Module):
    """Batch norm whose statistics never change. That makes it a scale and a shift of the
    convolution before it, and scaling the kernel is far cheaper than scaling the feature map."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, trainable: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels), requires_grad=trainable)
        self.bias = nn.Parameter(torch.zeros(channels), requires_grad=trainable)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, conv: nn.Conv2d, x: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        shift = self.bias - self.running_mean * scale
        return conv2d(x, conv.weight * scale[:, None, None, None], shift, conv.stride[0])


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


class Block(nn.Module):
    """A residual block. Its parts carry the names that ImageNet weight files use."""

    def __init__(self, settings: Backbone, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        norm = partial(FrozenNorm, trainable=settings.train_norms)
        self.is_bottleneck = settings.depth != 18
        if self.is_bottleneck:
            narrow = outputs // 4
            first_stride, second_stride = (stride, 1) if settings.style == "msra" else (1, stride)
            self.conv1, self.bn1 = _conv(inputs, narrow, 1, first_stride), norm(narrow)
            self.conv2, self.bn2 = _conv(narrow, narrow, 3, second_stride), norm(narrow)
            self.conv3, self.bn3 = _conv(narrow, outputs, 1), norm(outputs)
        else:
            self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), norm(outputs)
            self.conv2, self.bn2 = _conv(outputs, outputs, 3), norm(outputs)
        self.downsample = None
        if stride != 1 or inputs != outputs:
            self.downsample = nn.ModuleList([_conv(inputs, outputs, 1, stride), norm(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.downsample:
            conv, norm = self.downsample
            shortcut = norm(conv, x)
        x = self.bn1(self.conv1, x).relu_()
        x = self.bn2(self.conv2, x)
        if self.is_bottleneck:
            x = self.bn3(self.conv3, x.relu_())
        return x.add_(shortcut).relu_()


def stage(settings: Backbone, level: int) -> nn.Sequential:
    """The blocks that make C`level` out of the level below."""
    inputs = settings.width if level == 2 else settings.channels(level - 1)
    outputs = settings.channels(level)
    count = BLOCKS_PER_STAGE[settings.depth][level - 2]
    first = Block(settings, inputs, outputs, stride=1 if level == 2 else 2)
    rest = [Block(settings, outputs, outputs, stride=1) for _ in range(count - 1)]
    return nn.Sequential(first, *rest)


class ResNet(nn.Module):
    """Normalised images [N, 3, H, W] to {k: [N, C, H / 2**k, W / 2**k]}, for k from 2 to `top`."""

    def __init__(self, settings: Backbone, top: int = 5) -> None:
        super().__init__()
        self.conv1 = _conv(3, settings.width, 7, stride=2).requires_grad_(False)
        self.bn1 = FrozenNorm(settings.width, trainable=False)
        self.layer1 = stage(settings, 2).requires_grad_(False)
        self.layer2 = stage(settings, 3) if top >= 3 else None
        self.layer3 = stage(settings, 4) if top >= 4 else None
        self.layer4 = stage(settings, 5) if top >= 5 else None

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        # ReLU and max pooling commute, and this way round ReLU has a quarter of the cells.
        x = F.max_pool2d(self.bn1(self.conv1, images), 3, stride=2, padding=1).relu_()
        features = {}
        for level, layer in enumerate(
            [self.layer1, self.layer2, self.layer3, self.layer4], start=2
        ):
            if layer is not None:
                x = layer(x)
                features[level] = x
        return features
