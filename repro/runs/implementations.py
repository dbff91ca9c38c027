"""The implementations that can do a run. Nothing heavy is imported until a worker starts."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import util
from typing import Any

import baselines.mmdetection.limits
import baselines.torchvision_detector.limits
from repro.backend.spec import Variant
from repro.code_digest import Code, imported_code
from repro.errors import InputError, UnsupportedError, listing, unknown
from repro.settings.recipe import Recipe
from repro.user_code.reference import code_of, load_class

OURS = "repro"
BASELINE = baselines.mmdetection.limits.NAME  # the one that parity is checked against
_ACTIONS = "repro.backend.actions"
_REQUIRED_METHODS = ("tensors", "train", "predict", "environment")


@dataclass(frozen=True)
class KnownImplementation:
    title: str
    reference: (
        str  # to a `repro.backend.interface.Implementation`, as module:Class or FILE.py:Class
    )
    is_users: bool = False
    requires: tuple[str, ...] = ()  # modules that must be installed
    how_to_install: str = ""
    # Raises UnsupportedError for a recipe that it cannot express, or gives any remark for tables.
    caveat: Callable[[Recipe], str] = lambda _: ""
    # What `throughput` can time, by name, and a check that raises if one is not ready.
    variants: Mapping[str, Variant] = frozendict()
    check_variant: Callable[[Variant], None] = lambda _: None

    def check_installed(self) -> None:
        if self.is_users:
            self.load()
        if missing := [module for module in self.requires if util.find_spec(module) is None]:
            raise InputError(
                f"{self.title} is not installed (no module {missing[0]}). {self.how_to_install}"
            )

    def code(self) -> Code:
        """All that a worker runs for it."""
        if not self.is_users:
            return imported_code(self.reference.partition(":")[0], _ACTIONS)
        # It may build on ours, which `repro.api` offers.
        ours, theirs = IMPLEMENTATIONS[OURS].code(), code_of(self.reference)
        files = {f"yours/{name}": file_digest for name, file_digest in theirs.files.items()}
        return Code(ours.files | files, ours.libraries | theirs.libraries)

    def load(self) -> Any:
        if not self.is_users:
            return pkgutil.resolve_name(self.reference)
        kind = load_class(self.reference)
        if missing := [name for name in _REQUIRED_METHODS if not hasattr(kind, name)]:
            raise InputError(
                f"{self.reference} lacks {listing(missing)}. See `repro.api.Implementation`."
            )
        try:
            inspect.signature(kind).bind("spec", "clock")
        except TypeError as error:
            raise InputError(f"{self.reference} must take (spec, clock): {error}.") from error
        return kind


IMPLEMENTATIONS = {
    OURS: KnownImplementation("ours", "repro.engine.implementation:Ours"),
    BASELINE: KnownImplementation(
        "MMDetection",
        "baselines.mmdetection.implementation:MMDetection",
        requires=("mmdet", "mmcv", "mmengine"),
        how_to_install=(
            'Run `pip install ".[mmdet]"` in the checkout, or leave it out with `--impl repro`.'
        ),
        caveat=baselines.mmdetection.limits.caveat,
        variants=baselines.mmdetection.limits.VARIANTS,
        check_variant=baselines.mmdetection.limits.check_variant,
    ),
}
# With conventions of their own, their scores would not compare.
_ONLY_TIMED = {
    "torchvision": KnownImplementation(
        "torchvision",
        "baselines.torchvision_detector.implementation:Torchvision",
        caveat=baselines.torchvision_detector.limits.caveat,
    )
}


def contenders() -> dict[str, tuple[str, Variant]]:
    """The implementation and the variant behind each name that `throughput` takes."""
    by_name: dict[str, tuple[str, Variant]] = {}
    for name, known in (IMPLEMENTATIONS | _ONLY_TIMED).items():
        variants: Mapping[str, Variant] = known.variants or {name: "tuned"}
        by_name |= {contender: (name, variant) for contender, variant in variants.items()}
    return by_name


def absences(recipe: Recipe) -> dict[str, str]:
    """Why each implementation that cannot express the recipe cannot."""
    reasons = {}
    for name, known in IMPLEMENTATIONS.items():
        try:
            known.caveat(recipe)
        except UnsupportedError as error:
            reasons[name] = str(error)
    return reasons


def title_of(name: str) -> str:
    """For tables. A user's implementation, FILE.py:Class, goes by its class."""
    return IMPLEMENTATIONS[name].title if name in IMPLEMENTATIONS else name.rpartition(":")[2]


def implementation(name: str, *, only_timed: bool = False) -> KnownImplementation:
    if ":" in name:
        return KnownImplementation(title_of(name), name, is_users=True)
    known = IMPLEMENTATIONS | _ONLY_TIMED if only_timed else IMPLEMENTATIONS
    if name not in known:
        raise unknown("implementation", name, known)
    return known[name]
