"""The implementations that can do a run. Nothing heavy is imported until a worker starts."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import util

import baselines.mmdetection.limits
import baselines.torchvision_detector.limits
from repro.code_digest import Code, imported_code
from repro.errors import InputError, unknown
from repro.settings.recipe import Recipe


@dataclass(frozen=True)
class KnownImplementation:
    title: str
    module: str
    class_name: str  # a `repro.backend.interface.Implementation`
    requires: tuple[str, ...] = ()  # modules that must be installed
    how_to_install: str = ""
    # Raises UnsupportedError for a recipe that it cannot express, or gives any remark for tables.
    caveat: Callable[[Recipe], str] = lambda _: ""

    def check_installed(self) -> None:
        if missing := [module for module in self.requires if util.find_spec(module) is None]:
            raise InputError(
                f"{self.title} is not installed (no module {missing[0]}). {self.how_to_install}"
            )

    def code(self) -> Code:
        """All that a worker runs for it."""
        return imported_code(self.module, "repro.backend.actions")


IMPLEMENTATIONS = {
    "repro": KnownImplementation("ours", "repro.engine.implementation", "Ours"),
    "mmdet": KnownImplementation(
        "MMDetection",
        "baselines.mmdetection.implementation",
        "MMDetection",
        requires=("mmdet", "mmcv", "mmengine"),
        how_to_install=(
            'Run `pip install ".[mmdet]"` in the checkout, or leave it out with `--impl repro`.'
        ),
        caveat=baselines.mmdetection.limits.caveat,
    ),
}
# With conventions of their own, their scores would not compare.
_ONLY_TIMED = {
    "torchvision": KnownImplementation(
        "torchvision",
        "baselines.torchvision_detector.implementation",
        "Torchvision",
        caveat=baselines.torchvision_detector.limits.caveat,
    )
}


def title_of(name: str) -> str:
    """For tables. A user's implementation, FILE.py:Class, goes by its class."""
    return IMPLEMENTATIONS[name].title if name in IMPLEMENTATIONS else name.rpartition(":")[2]


def implementation(name: str, *, only_timed: bool = False) -> KnownImplementation:
    known = IMPLEMENTATIONS | _ONLY_TIMED if only_timed else IMPLEMENTATIONS
    if name not in known:
        raise unknown("implementation", name, known)
    return known[name]
