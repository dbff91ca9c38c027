"""The feature pyramid, as whole maps or only around chosen cells.

    M5 = lateral(C5)
    Mk = lateral(Ck) + upsample(Mk+1)
    Pk = output(Mk)
    P6 = every second cell of P5

The Mk are called the merged maps.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.kernels.convolution import eager_on_cpu
from repro.model.convolution import Conv
from repro.model.patches import LazyMap, parents, take, whole
from repro.settings.recipe import TOP_LEVEL

type Maps = dict[int, Tensor]  # level -> [N, C, H, W]


class FPN(nn.Module):
    """{k: Ck [N, channels_in[k], H, W]} to {k: Pk [N, channels, H, W]} for k in `levels`."""

    def __init__(
        self,
        channels_in: Mapping[int, int],
        channels: int = 256,
        levels: Sequence[int] = (2, 3, 4, 5, 6),
        *,
        lateral: bool = True,
        top_down: bool = True,
    ) -> None:
        super().__init__()
        self.levels = tuple(levels)
        self.top_down = top_down
        outputs = sorted({min(level, TOP_LEVEL) for level in levels})
        self.finest = outputs[0]
        self.top = TOP_LEVEL if top_down else outputs[-1]
        laterals = range(self.finest, self.top + 1) if lateral else [self.top]
        self.lateral = nn.ModuleDict({str(k): Conv(channels_in[k], channels, 1) for k in laterals})
        self.output = nn.ModuleDict({str(k): Conv(channels, channels, 3) for k in outputs})

    def forward(self, features: Maps) -> Maps:
        merged = self._merged(features, down_to=self.finest)
        pyramid = {int(level): conv(merged[int(level)]) for level, conv in self.output.items()}
        return {
            k: pyramid[k] if k <= TOP_LEVEL else pyramid[TOP_LEVEL][..., ::2, ::2]
            for k in self.levels
        }

    def patches(self, features: Maps, cells: dict[int, Tensor]) -> dict[int, Tensor]:
        """What `cut_patches(self(features), cells)` gives, without the rest of the pyramid.

        A cell of Pk needs only 3x3 cells of Mk, so the finest Mk is never built whole.
        """
        # A CPU skips the next Mk too. With fixed shapes, the spare slots would cost more.
        lazy_count = 2 if eager_on_cpu(features[self.finest]) else 1
        first_whole = min(self.finest + lazy_count, self.top + 1)
        built = self._merged(features, down_to=first_whole)
        merged = {level: whole(values) for level, values in built.items()}
        for level in reversed(range(self.finest, first_whole)):
            compute = partial(self._merged_at, level, features[level], merged.get(level + 1))
            merged[level] = LazyMap(features[level].shape[2:], compute)

        patches = {}
        for level, centres in cells.items():
            source = min(level, TOP_LEVEL)  # P6 is read from P5
            output = LazyMap(merged[source].size, partial(self._output_at, source, merged[source]))
            patches[level] = output.patches(centres, spacing=2 ** (level - source))
        return patches

    def _merged(self, features: Maps, down_to: int) -> Maps:
        """The whole Mk, from the top level down."""
        merged: Maps = {}
        for level in range(self.top, down_to - 1, -1):
            terms = []
            if str(level) in self.lateral:
                terms.append(self.lateral[str(level)](features[level]))
            if self._descends_to(level):
                size = features[level].shape[-2:]
                terms.append(F.interpolate(merged[level + 1], size, mode="nearest"))
            merged[level] = reduce(Tensor.add_, terms)
        return merged

    def _merged_at(
        self, level: int, feature: Tensor, coarser: LazyMap | None, cells: Tensor
    ) -> Tensor:
        """[U, C] Mk at the cells [U, 3], from Ck and Mk+1."""
        terms = []
        if coarser is not None and self._descends_to(level):
            terms.append(coarser.read(parents(cells)))
        if str(level) in self.lateral:
            terms.append(cast(Conv, self.lateral[str(level)]).at_cells(take(feature, cells)))
        return reduce(torch.add, terms)

    def _output_at(self, level: int, merged: LazyMap, cells: Tensor) -> Tensor:
        """[U, C] Pk at the cells [U, 3], from Mk."""
        return cast(Conv, self.output[str(level)]).at_cells(merged.patches(cells))

    def _descends_to(self, level: int) -> bool:
        return self.top_down and level < self.top
