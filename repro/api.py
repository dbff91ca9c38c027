"""The Python interface: train, evaluate and predict, and the network's parts as plain modules.

PyTorch is imported only for the names that need it: `train` and `evaluate` leave it to a worker.
"""

from collections.abc import Sequence
from pathlib import Path

from repro.backend.spec import RunSpec
from repro.data.plan import Plan
from repro.data.split import ImageDetections
from repro.errors import ReproError
from repro.harness import single
from repro.metrics.recall import Scores
from repro.settings.catalog import Catalog
from repro.settings.recipe import Recipe
from repro.settings.request import Request
lazy from repro.backend.checkpoint import State
lazy from repro.backend.interface import Implementation
lazy from repro.backend.source import Source
lazy from repro.backend.step_log import Clock, StepLog
lazy from repro.engine.implementation import Ours
lazy from repro.harness.predict import Predictor
lazy from repro.model.backbone import ResNet
lazy from repro.model.convolution import Conv
lazy from repro.model.fpn import FPN
lazy from repro.model.rpn import RPN

__all__ = [
    "FPN",
    "RPN",
    "Clock",
    "Conv",
    "Found",
    "ImageDetections",
    "Implementation",
    "Ours",
    "Plan",
    "Predictor",
    "ReproError",
    "ResNet",
    "RunSpec",
    "Source",
    "State",
    "StepLog",
    "evaluate",
    "load_recipe",
    "train",
]

Found = ImageDetections


def load_recipe(
    row: str = "1c", recipe: str = "paper", profile: str = "full", settings: Sequence[str] = ()
) -> Recipe:
    """The resolved settings of one row. `settings` are written as for `--set`."""
    return Catalog.load(recipe, profile, settings).recipe(row)


def train(
    data: str | Path | None = None,
    *,
    row: str = "joint",
    recipe: str = "1x",
    profile: str | None = None,
    settings: Sequence[str] = (),
    seed: int = 0,
    val_share: float | None = None,
    device: str = "auto",
    out: str | Path | None = None,
) -> single.Trained:
    """Train one model, or reuse its run. Returns its `weights`, `proposer` and `scores`."""
    request = Request(
        data=_path(data),
        recipe=recipe,
        profile=profile,
        overrides=list(settings),
        val_share=val_share,
        device=device,
        out=_path(out),
    )
    return single.train(request, row, "repro", seed)[0]


def evaluate(
    weights: str | Path,
    data: str | Path | None = None,
    *,
    proposer: str | Path | None = None,
    val_share: float | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> Scores:
    """A model's scores on the validation split. A Fast R-CNN also needs its `proposer`."""
    request = Request(data=_path(data), val_share=val_share, device=device, trust_code=trust_code)
    return single.evaluate(request, Path(weights), _path(proposer), "repro")[1].scores


def _path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)
