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
type Entry = dict[str, Tensor]  # one map, under the name of its order in memory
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
        [(layout, pixels)] = _as_stored(image).items()
        content = xxhash.xxh3_128_hexdigest(pixels.numpy())
        name = f"{self._backbone_key}-{layout}-{image.shape[2]}-{content}"
        files = {level: self._folder / f"{name}-C{level}.safetensors" for level in self._levels}
        with suppress(OSError, SafetensorError):
            return {level: _as_computed(load_file(file)) for level, file in files.items()}

        maps = self._backbone(image)
        entries = {level: _as_stored(maps[level]) for level in self._levels}
        if self._has_room:
            self._store({files[level]: entry for level, entry in entries.items()})
        return {level: _as_computed(entry) for level, entry in entries.items()}

    def _store(self, entries: dict[Path, Entry]) -> None:
        with suppress(OSError, SafetensorError):  # another run may rename or delete files meanwhile
            used = sum(file.stat().st_size for file in self._folder.glob("[!.]*.safetensors"))
            needed = sum(maps.nbytes for entry in entries.values() for maps in entry.values())
            self._has_room = used + needed <= self._most_bytes
            if not self._has_room:
                return
            for file, entry in entries.items():
                with atomic(file) as partial:
                    save_file(entry, partial)


def _as_stored(maps: Tensor) -> Entry:
    """The order in memory is kept, as it chooses the next layer's kernel and so its rounding."""
    if maps.stride(1) == 1:
        return {"NHWC": maps.permute(0, 2, 3, 1).contiguous()}
    return {"NCHW": maps.contiguous()}


def _as_computed(entry: Entry) -> Tensor:
    """[N, C, H, W]"""
    return entry["NHWC"].permute(0, 3, 1, 2) if "NHWC" in entry else entry["NCHW"]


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
