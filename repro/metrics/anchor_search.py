"""Fits anchor sizes and ratios to objects, by their mean best IoU on the real grid."""

import numpy as np
from scipy.optimize import minimize

from repro.data.split import Array
from repro.metrics.coverage import Placed, grid_for
from repro.model.matching import Nearest
from repro.settings.recipe import Anchors, Recipe

_MOST_OBJECTS = 12_000  # a mean over more would not move the answer
_STEP = 0.02  # of the logarithms, for the slope: wide enough to see past the steps that the grid puts in it


def fit_anchors(placed: Placed, recipe: Recipe, ratio_count: int) -> Anchors:
    """As many sizes as `recipe` has, and `ratio_count` ratios."""
    boxes = placed.boxes[np.random.default_rng(0).permutation(len(placed.boxes))[:_MOST_OBJECTS]]
    pieces = np.array_split(boxes, 1 + len(boxes) // 500)  # each stays in the cache
    largest, size_count = placed.sizes.max(axis=0).tolist(), len(recipe.anchors.sizes)

    def anchors(logarithms: Array) -> Anchors:
        sizes, ratios = (
            tuple(float(f"{one:.3g}") for one in np.sort(np.exp(part)))
            for part in np.split(logarithms, [size_count])
        )
        return recipe.anchors.model_copy(update={"sizes": sizes, "ratios": ratios})

    def shortfall(logarithms: Array) -> float:
        grid = grid_for(largest, recipe.model_copy(update={"anchors": anchors(logarithms)}))
        return (
            -100 * float(sum(Nearest(grid, some).best_iou().sum() for some in pieces)) / len(boxes)
        )

    def spread(values: Array, count: int) -> Array:
        return np.quantile(values, (np.arange(count) + 0.5) / count) + np.linspace(
            -0.05, 0.05, count
        )

    width, height = np.log((boxes[:, 2:] - boxes[:, :2]).clip(min=1)).T
    ratios, sides = (
        spread(height - width, ratio_count),
        (width + height) / 2 - np.log(recipe.input.object_scale),
    )
    starts = [
        np.append(sizes, ratios)
        for sizes in (np.log(recipe.anchors.sizes), spread(sides, size_count))
    ]
    bounds = [np.log([2, 4096])] * size_count + [np.log([1 / 32, 32])] * ratio_count
    options = {"maxiter": 40, "maxfun": 1500, "ftol": 1e-6}

    def slope(at: Array) -> Array:
        return np.array(
            [shortfall(at + step) - shortfall(at - step) for step in _STEP * np.eye(len(at))]
        ) / (2 * _STEP)

    fits = [
        minimize(shortfall, start, jac=slope, method="L-BFGS-B", bounds=bounds, options=options).x
        for start in starts
    ]
    own = [np.log([*recipe.anchors.sizes, *recipe.anchors.ratios])] * (
        len(recipe.anchors.ratios) == ratio_count
    )
    return anchors(min([*fits, *own], key=shortfall))
