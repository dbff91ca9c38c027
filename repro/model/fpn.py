"""The feature pyramid, as whole maps or only around chosen cells.

M5 = lateral(C5)      Mk = lateral(Ck) + upsample(Mk+1)      Pk = output(Mk)      P6 = every second cell of P5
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

Maps = dict[int, Tensor]  # level -> [N, C, H, W]


class FPN(nn.Module):
    """{level: Ck [N, channels_in[level], H, W]} to {level: Pk [N, channels, H, W]} for each of `levels`."""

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
        self.levels, self.top_down = tuple(levels), top_down
        outputs = sorted({min(level, TOP_LEVEL) for level in levels})
        self.finest, self.top = outputs[0], TOP_LEVEL if top_down else outputs[-1]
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
        """What `cut_patches(self(features), cells)` gives, without computing the rest of the pyramid.

        A cell of Pk needs only 3x3 cells of Mk. The finest Mk, and on a CPU the next too, is never built whole.
        """
        # With fixed shapes, the spare slots would outweigh the second saving.
        unbuilt = 2 if eager_on_cpu(features[self.finest]) else 1
        merged = {
            level: whole(values)
            for level, values in self._merged(features, self.finest + unbuilt).items()
        }
        for level in reversed(range(self.finest, min(self.finest + unbuilt, self.top + 1))):
            compute = partial(self._merged_at, level, features[level], merged.get(level + 1))
            merged[level] = LazyMap(features[level].shape[2:], compute)
        pyramid = {
            k: LazyMap(merged[k].size, partial(self._output_at, k, merged[k]))
            for k in map(int, self.output)
        }
        return {
            level: pyramid[min(level, TOP_LEVEL)].patches(
                centres, spacing=1 if level <= TOP_LEVEL else 2
            )
            for level, centres in cells.items()
        }

    def _output_at(self, level: int, merged: LazyMap, cells: Tensor) -> Tensor:
        return cast(Conv, self.output[str(level)]).at_cells(merged.patches(cells))

    def _merged_at(
        self, level: int, feature: Tensor, coarser: LazyMap | None, cells: Tensor
    ) -> Tensor:
        terms = (
            [coarser.read(parents(cells))]
            if coarser is not None and self._descends_to(level)
            else []
        )
        if str(level) in self.lateral:
            terms.append(cast(Conv, self.lateral[str(level)]).at_cells(take(feature, cells)))
        return reduce(torch.add, terms)

    def _merged(self, features: Maps, down_to: int) -> Maps:
        merged: Maps = {}
        for level in range(self.top, down_to - 1, -1):
            terms = (
                [self.lateral[str(level)](features[level])] if str(level) in self.lateral else []
            )
            if self._descends_to(level):
                terms.append(
                    F.interpolate(merged[level + 1], features[level].shape[-2:], mode="nearest")
                )
            merged[level] = reduce(Tensor.add_, terms)
        return merged

    def _descends_to(self, level: int) -> bool:
        return self.top_down and level < self.top
