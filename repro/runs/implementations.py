"""The implementations that can take a job. Nothing heavy is imported until a worker starts."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

import baselines.mmdetection.config
import baselines.torchvision_detector.limits
from repro.errors import InputError, unknown
from repro.files import PACKAGE, digest, source_digest
from repro.settings.recipe import Recipe

_SHARED_SOURCES = (
    "settings/recipe.py",
    "runs/work.py",
    *(f"data/{name}.py" for name in ("geometry", "images", "plan", "proposals", "split")),
)
_SHARED_ENGINE = ("card", "checkpoint", "step_log", "ranks", "interface", "weights")


@dataclass(frozen=True)
class Implementation:
    title: str
    side: str  # "module:class", a `repro.backend.interface.Side`
    sources: tuple[Path, ...]  # its numerical code
    modules: tuple[str, ...] = ()  # that must be installed
    how_to_install: str = ""
    # Raises UnsupportedError for a recipe that it cannot express; otherwise gives any caveat for the report.
    caveat: Callable[[Recipe], str] = lambda _: ""

    def check_installed(self) -> None:
        if missing := [module for module in self.modules if util.find_spec(module) is None]:
            raise InputError(
                f"{self.title} is not installed (no module {missing[0]}). {self.how_to_install}"
            )

    def code_digest(self) -> str:
        shared = [PACKAGE / name for name in _SHARED_SOURCES] + [
            PACKAGE / f"backend/{name}.py" for name in _SHARED_ENGINE
        ]
        libraries = [metadata.version(name) for name in ("torch", "torchvision")]
        return digest([source_digest(*shared, *self.sources), libraries])


IMPLEMENTATIONS = {
    "repro": Implementation(
        "ours", "repro.engine.implementation:Ours", (PACKAGE / "model", PACKAGE / "engine")
    ),
    "mmdet": Implementation(
        "MMDetection",
        "baselines.mmdetection.implementation:MMDetection",
        (PACKAGE.parent / "baselines/mmdetection",),
        modules=("mmdet", "mmcv", "mmengine"),
        how_to_install='Run `pip install ".[mmdet]"` in the checkout, or leave it out with `--impl repro`.',
        caveat=baselines.mmdetection.config.caveat,
    ),
}
# With conventions of their own, their scores would not compare.
_ONLY_TIMED = {
    "torchvision": Implementation(
        "torchvision",
        "baselines.torchvision_detector.implementation:Torchvision",
        sources=(),
        caveat=baselines.torchvision_detector.limits.caveat,
    )
}


def implementation(name: str, *, only_timed: bool = False) -> Implementation:
    known = IMPLEMENTATIONS | _ONLY_TIMED if only_timed else IMPLEMENTATIONS
    if name not in known:
        raise unknown("implementation", name, known)
    return known[name]
