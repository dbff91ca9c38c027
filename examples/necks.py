"""PANet's neck (Liu et al., CVPR 2018): an FPN, and then a path from its finest level back up."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from repro.api import FPN, Conv


class PAFPN(FPN):
    """Its new layers have MMDetection's names, so that both start from the same weights."""

    def __init__(
        self, channels_in: Mapping[int, int], channels: int, levels: Sequence[int]
    ) -> None:
        super().__init__(channels_in, channels, levels=(2, 3, 4, 5))
        self.wanted_levels = levels
        self.downsample_convs = nn.ModuleList(Conv(channels, channels, 3, 2) for _ in range(3))
        self.pafpn_convs = nn.ModuleList(Conv(channels, channels, 3) for _ in range(3))

    def forward(self, features: dict[int, Tensor]) -> dict[int, Tensor]:
        top_down = super().forward(features)
        outputs = {2: top_down[2]}
        rising = top_down[2]
        for level, downsample, smooth in zip(
            (3, 4, 5), self.downsample_convs, self.pafpn_convs, strict=True
        ):
            rising = top_down[level] + downsample(rising)
            outputs[level] = smooth(rising)
        outputs[6] = outputs[5][..., ::2, ::2]
        return {level: outputs[level] for level in self.wanted_levels}
