"""ResNet with frozen batch norm, folded into each convolution as it runs."""

import torch
from torch import Tensor, nn

from repro.kernels.convolution import conv2d, max_pool
from repro.settings.recipe import Backbone

BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class FrozenNorm(nn.Module):
    """Batch norm whose statistics never change. That makes it a scale and a shift of the convolution before
    it, and scaling the kernel is far cheaper than scaling the feature map."""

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
        if settings.depth == 18:
            convs = [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]
        else:
            narrow = outputs // 4
            first, second = (stride, 1) if settings.style == "msra" else (1, stride)
            convs = [
                _conv(inputs, narrow, 1, first),
                _conv(narrow, narrow, 3, second),
                _conv(narrow, outputs, 1),
            ]
        self.branch = [
            (conv, FrozenNorm(conv.out_channels, settings.train_norms)) for conv in convs
        ]
        for number, (conv, norm) in enumerate(self.branch, start=1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
        projection = [_conv(inputs, outputs, 1, stride), FrozenNorm(outputs, settings.train_norms)]
        self.downsample = nn.ModuleList(projection) if stride != 1 or inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.downsample[1](self.downsample[0], x) if self.downsample else x
        for conv, norm in self.branch[:-1]:
            x = norm(conv, x).relu_()
        conv, norm = self.branch[-1]
        return norm(conv, x).add_(shortcut).relu_()


def stage(settings: Backbone, level: int) -> nn.Sequential:
    """The blocks that make C`level` out of the level below."""
    inputs, stride = (settings.width, 1) if level == 2 else (settings.channels(level - 1), 2)
    outputs, count = settings.channels(level), BLOCKS_PER_STAGE[settings.depth][level - 2]
    rest = [Block(settings, outputs, outputs, 1) for _ in range(count - 1)]
    return nn.Sequential(Block(settings, inputs, outputs, stride), *rest)


class ResNet(nn.Module):
    """Normalised images [N, 3, H, W] to {level: [N, C, H / 2**level, W / 2**level]}, from level 2 to `top`."""

    def __init__(self, settings: Backbone, top: int = 5) -> None:
        super().__init__()
        self.conv1 = _conv(3, settings.width, 7, stride=2)
        self.bn1 = FrozenNorm(settings.width, trainable=False)
        self.stages = {level: stage(settings, level) for level in range(2, top + 1)}
        for level, blocks in self.stages.items():
            self.add_module(f"layer{level - 1}", blocks)
        self.conv1.requires_grad_(False)
        self.stages[2].requires_grad_(False)

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        # ReLU and max pooling commute, and this way round ReLU has a quarter of the cells.
        x = max_pool(self.bn1(self.conv1, images)).relu_()
        features = {}
        for level, blocks in self.stages.items():
            features[level] = x = blocks(x)
        return features
