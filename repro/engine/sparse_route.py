"""Whether a pyramid may be trained at the sampled cells alone, by its method `patches`."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from repro.model.patches import cut_patches
from repro.user_code.parts import seeded

_TOLERANCE = 1e-8  # in float64, relative to the largest value
_CELLS = 12  # on each level, besides its corners
_CANVAS = (96, 64)  # small, since every run waits for this, in float64


def is_exact(pyramid: nn.Module, channels_in: dict[int, int]) -> bool:
    """True if `patches` gives the values and gradients that `forward` gives."""
    # One trial cannot show that they are equal for all weights, so `patches` must also have been
    # written with this `forward` in view, and not be inherited from under it.
    for kind in type(pyramid).__mro__:
        if "patches" in vars(kind):
            break
        if "forward" in vars(kind):
            return False

    with seeded(0, "sparse route"), torch.enable_grad():
        trial: Any = deepcopy(pyramid).to("cpu", torch.float64).requires_grad_().train()
        features = {level: _random_map(level, count) for level, count in channels_in.items()}
        inputs = [*features.values(), *trial.parameters()]
        try:
            whole = trial(features)
            cells = {level: _some_cells(maps) for level, maps in whole.items()}
            dense = _with_gradients(cut_patches(whole, cells), inputs)
            sparse = _with_gradients(trial.patches(features, cells), inputs)
        except Exception:  # such as a layer that was replaced by one with no `at_cells`
            return False
    return all(
        found.shape == expected.shape
        and (found - expected).abs().max() <= _TOLERANCE * expected.abs().max()
        for found, expected in zip(sparse, dense, strict=True)
    )


def _random_map(level: int, channels: int) -> Tensor:
    """[2, C, H, W]"""
    size = [side >> level for side in _CANVAS]
    return torch.randn(2, channels, *size, dtype=torch.float64, requires_grad=True)


def _some_cells(maps: Tensor) -> Tensor:
    """[U, 3]"""
    count, _, height, width = maps.shape
    drawn = torch.stack([torch.randint(size, (_CELLS,)) for size in (count, height, width)], dim=1)
    corners = torch.tensor([[0, 0, 0], [count - 1, height - 1, width - 1]])
    return torch.cat([drawn, corners])


def _with_gradients(patches: dict[int, Tensor], inputs: list[Tensor]) -> list[Tensor]:
    values = torch.cat([patches[level].flatten() for level in sorted(patches)])
    gradients = torch.autograd.grad(values.sin().sum(), inputs, materialize_grads=True)
    return [values, *gradients]
