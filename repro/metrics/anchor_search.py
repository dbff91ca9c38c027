"""Fits anchor sizes and ratios to objects, by their mean best IoU on the real grid.

The search moves a point that holds the logarithms of the sizes, then those of the ratios.
"""

import numpy as np
from scipy.optimize import minimize

from repro.data.split import Array
from repro.metrics.coverage import Placed, grid_for
from repro.model.matching import Nearest
from repro.settings.recipe import Anchors, Recipe

_MOST_OBJECTS = 12_000  # a mean over more would not move the answer
_OBJECTS_AT_ONCE = 500  # keeps the work in the cache
_SLOPE_STEP = 0.02  # wide enough to see past the steps that the grid puts in the loss
_SIZE_BOUNDS = np.log([2, 4096])
_RATIO_BOUNDS = np.log([1 / 32, 32])
_OPTIONS = {"maxiter": 40, "maxfun": 1500, "ftol": 1e-6}


def fit_anchors(placed: Placed, recipe: Recipe, ratio_count: int) -> Anchors:
    """As many sizes as `recipe` has, and `ratio_count` ratios."""
    sample = np.random.default_rng(0).permutation(len(placed.boxes))[:_MOST_OBJECTS]
    boxes = placed.boxes[sample]
    batches = np.array_split(boxes, 1 + len(boxes) // _OBJECTS_AT_ONCE)
    largest_image = placed.sizes.max(axis=0).tolist()
    size_count = len(recipe.anchors.sizes)

    def anchors_at(point: Array) -> Anchors:
        sizes, ratios = map(_rounded_values, np.split(point, [size_count]))
        return recipe.anchors.model_copy(update={"sizes": sizes, "ratios": ratios})

    def loss(point: Array) -> float:
        """Minus the mean best IoU, in percent."""
        grid = grid_for(largest_image, recipe.model_copy(update={"anchors": anchors_at(point)}))
        total = sum(Nearest(grid, batch).best_iou().sum() for batch in batches)
        return -100 * float(total) / len(boxes)

    def slope(point: Array) -> Array:
        steps = _SLOPE_STEP * np.eye(len(point))
        rises = [loss(point + step) - loss(point - step) for step in steps]
        return np.array(rises) / (2 * _SLOPE_STEP)

    bounds = [_SIZE_BOUNDS] * size_count + [_RATIO_BOUNDS] * ratio_count
    points = [
        minimize(loss, start, jac=slope, method="L-BFGS-B", bounds=bounds, options=_OPTIONS).x
        for start in _starting_points(boxes, recipe, ratio_count)
    ]
    if len(recipe.anchors.ratios) == ratio_count:  # so the answer is never worse than the recipe's
        points.append(np.log([*recipe.anchors.sizes, *recipe.anchors.ratios]))
    return anchors_at(min(points, key=loss))


def _starting_points(boxes: Array, recipe: Recipe, ratio_count: int) -> list[Array]:
    """Ratios like the objects', once with the recipe's sizes and once with the objects'."""
    log_width, log_height = np.log((boxes[:, 2:] - boxes[:, :2]).clip(min=1)).T
    log_size = (log_width + log_height) / 2 - np.log(recipe.input.object_scale)
    ratios = _spread_over(log_height - log_width, ratio_count)
    return [
        np.append(np.log(recipe.anchors.sizes), ratios),
        np.append(_spread_over(log_size, len(recipe.anchors.sizes)), ratios),
    ]


def _spread_over(values: Array, count: int) -> Array:
    """`count` even quantiles, pushed apart a little so that no two start alike."""
    quantiles = np.quantile(values, (np.arange(count) + 0.5) / count)
    return quantiles + np.linspace(-0.05, 0.05, count)


def _rounded_values(logarithms: Array) -> tuple[float, ...]:
    """Rising, and to the three digits that are written to the file."""
    return tuple(float(f"{value:.3g}") for value in np.sort(np.exp(logarithms)))
