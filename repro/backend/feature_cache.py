"""A frozen backbone's features, computed once for each image and read from disk after that.

An entry is named by the very pixels that went in, and holds the very values that came out. So the
cache changes no number, whether it is empty, full or deleted in the middle of a run.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from repro.backend.run_files import WEIGHTS
from repro.backend.spec import RunSpec
from repro.files import atomic, digest, file_digest
from repro.user_code.reference import by_content

type Maps = dict[int, Tensor]  # level -> [N, C, H, W]
type Backbone = Callable[[Tensor], Maps]


class FeatureCache:
    """Stands in for `backbone`, of whose maps the run reads `levels`."""

    def __init__(self, backbone: Backbone, levels: Sequence[int], spec: RunSpec) -> None:
        assert spec.feature_cache is not None
        self._backbone = backbone
        self._levels = levels
        self._folder = spec.feature_cache
        self._most_bytes = spec.feature_cache_bytes
        self._backbone_key = _backbone_key(spec)
        self._has_room = True

    def __call__(self, images: Tensor) -> Maps:
        per_image = [self._features(image[None]) for image in images]
        if len(per_image) == 1:  # no copy, so that only the cells that are used are ever read
            return per_image[0]
        return {level: torch.cat([maps[level] for maps in per_image]) for level in self._levels}

    def _features(self, image: Tensor) -> Maps:
        pixels = _channels_last(image).numpy()
        name = f"{self._backbone_key}-{image.shape[2]}-{xxhash.xxh3_128_hexdigest(pixels)}"
        files = {level: self._folder / f"{name}-C{level}.safetensors" for level in self._levels}
        with suppress(OSError, SafetensorError):
            return {k: load_file(file)["map"].permute(0, 3, 1, 2) for k, file in files.items()}

        maps = self._backbone(image)
        if self._has_room:
            self._store({file: _channels_last(maps[level]) for level, file in files.items()})
        return {level: maps[level] for level in self._levels}

    def _store(self, maps: dict[Path, Tensor]) -> None:
        with suppress(OSError, SafetensorError):  # another run may rename or delete files meanwhile
            used = sum(file.stat().st_size for file in self._folder.glob("[!.]*.safetensors"))
            needed = sum(values.nbytes for values in maps.values())
            self._has_room = used + needed <= self._most_bytes
            if not self._has_room:
                return
            for file, values in maps.items():
                with atomic(file) as partial:
                    save_file({"map": values}, partial)


def _channels_last(maps: Tensor) -> Tensor:
    """[N, H, W, C]"""
    return maps.permute(0, 2, 3, 1).contiguous()


def _backbone_key(spec: RunSpec) -> str:
    """All that decides the backbone's function. Rows and seeds share it where they can."""
    for needed in spec.needs:
        is_the_start = spec.start_from == needed.folder / WEIGHTS
        is_alike = needed.recipe.backbone == spec.recipe.backbone
        if is_the_start and is_alike and needed.recipe.backbone.frozen:
            return _backbone_key(needed)  # that run has left the backbone as it was
    settings = spec.recipe.backbone.model_dump(mode="json", exclude={"weights"})
    earlier_model = spec.start_from and file_digest(spec.start_from)
    weights = spec.imagenet_digest or spec.seed
    settings["module"] = settings["module"] and by_content(settings["module"])
    settings["changes"] = spec.recipe.baselines.get(spec.impl)
    return digest([spec.impl, spec.code, spec.precision, settings, weights, earlier_model])
