"""The best of many scores."""

import numpy as np
import torch
from torch import Tensor

from repro.kernels.convolution import eager_on_cpu


def best_first(scores: Tensor, count: int) -> Tensor:
    """[N, count] The positions of the highest of `scores` [N, S], or of all if there are fewer.

    Of equal scores the first wins, which `topk` does not promise.
    """
    if not eager_on_cpu(scores) or scores.shape[1] <= 2 * count:
        return scores.argsort(descending=True, stable=True)[:, :count]
    # A CPU sorts slowly, and finds the lowest score that can count in a fraction of that time.
    floors = np.partition(scores.numpy(), -count, axis=1)[:, -count]
    best = []
    for of_image, floor in zip(scores, floors.tolist(), strict=True):
        contenders = (~(of_image < floor)).nonzero()[:, 0]  # a sort puts NaN first, so it stays
        best.append(contenders[of_image[contenders].argsort(descending=True, stable=True)[:count]])
    return torch.stack(best)
