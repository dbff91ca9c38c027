"""A convolution layer that can also be evaluated at chosen cells alone."""

from torch import Tensor, nn

from repro.kernels.convolution import conv2d, linear


class Conv(nn.Conv2d):
    """Padded by half its kernel. It starts from Glorot's distribution, as FPN's layers do."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        """A whole map [N, C, H, W]."""
        return conv2d(x, self.weight, self.get_parameter("bias"), self.stride[0])

    def at_cells(self, patches: Tensor) -> Tensor:
        """[U, outputs] from all that the kernel covers at each of U cells, [U, side, side, C]."""
        kernel = self.weight.permute(0, 2, 3, 1).flatten(1)
        return linear(patches.flatten(1), kernel, self.get_parameter("bias"))
