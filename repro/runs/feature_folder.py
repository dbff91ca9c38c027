"""The folder in which a command's runs share the features of a frozen backbone."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from repro.backend.spec import RunSpec
from repro.data.dataset import Dataset
from repro.data.plan import prediction_view
from repro.data.split import Split
from repro.settings.recipe import TOP_LEVEL, Recipe
from repro.settings.request import Request

_GB = 10**9
_BYTES_PER_VALUE = {"bf16": 2, "fp32": 4, "fp64": 8}


class FeatureFolder:
    def __init__(self, request: Request, out: Path, dataset: Dataset) -> None:
        self.is_kept = request.feature_cache is not None
        self._outlives_rung = request.ladder is not None
        self.path = (request.feature_cache or (request.ladder or out) / "cached-features").resolve()
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        stored = sum(file.stat().st_size for file in self.path.glob("[!.]*.safetensors"))
        room = (stored + shutil.disk_usage(existing).free) // 2  # checkpoints need disk too
        self.most_bytes = min(int(request.feature_cache_gb * _GB), room)
        self._dataset = dataset

    def serves(self, recipe: Recipe, device: str) -> bool:
        """A GPU computes features in less time than it takes to read them."""
        return recipe.has_frozen_backbone and device == "cpu"

    def expected_bytes(self, specs: Iterable[RunSpec]) -> int:
        """What these runs will store. Each implementation has features of its own."""
        by_impl: dict[str, int] = {}
        for spec in specs:
            if spec.feature_cache:
                by_impl[spec.impl] = max(by_impl.get(spec.impl, 0), self._bytes_of(spec))
        return min(sum(by_impl.values()), self.most_bytes)

    def announcement(self, specs: Iterable[RunSpec]) -> str:
        if not (size := self.expected_bytes(specs)):
            return ""
        fate = "where they are kept" if self.is_kept else "until the command ends"
        return (
            f"The frozen backbone's features will take about {size / _GB:.1f} GB, and at most "
            f"{self.most_bytes / _GB:.3g} GB, in {self.path}, {fate}."
        )

    def close(self) -> None:
        if not (self.is_kept or self._outlives_rung):
            shutil.rmtree(self.path, ignore_errors=True)

    def _bytes_of(self, spec: RunSpec) -> int:
        recipe = spec.recipe
        levels = range(2, TOP_LEVEL + 1)
        values_per_pixel = sum(recipe.backbone.channels(level) / 4**level for level in levels)
        mirrorings = 2 if 0 < recipe.input.flip_probability < 1 else 1
        pixels = mirrorings * _pixels(self._dataset.train, recipe)
        pixels += _pixels(self._dataset.val, recipe)
        return round(pixels * values_per_pixel * _BYTES_PER_VALUE[spec.precision])


def _pixels(split: Split, recipe: Recipe) -> int:
    views = (prediction_view(split, image, recipe.input) for image in range(len(split)))
    return sum(math.prod(view.canvas) for view in views)
